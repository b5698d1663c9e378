"""The eager and the traced path: which a call takes, what tools see of it, and that both check alike."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import flash_attn_compat as fa
from flash_attn_compat import fa3, vllm
from flash_attn_compat._core.dispatch.op import Op
from flash_attn_compat.linear import chunk_gated_delta_rule
from tests.support.training_calls import CALLS, cached, dense, observe, packed


class Transparent(TorchDispatchMode):
    """Any dispatch mode sends a call down the traced path."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


PATHS = {"eager": nullcontext, "autocast": lambda: torch.autocast("cpu"), "traced": Transparent}


def delta_rule_inputs():
    q, k, v = torch.randn(3, 2, 9, 2, 8)
    return [q, k / 4, v, -torch.rand(2, 9, 2), torch.rand(2, 9, 2)]


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_autocast_and_gradients_stay_eager(name, grad, monkeypatch):
    monkeypatch.setattr(Op, "run_traced", lambda *arguments: pytest.fail("the call was traced"))
    with torch.autocast("cpu") if "passes" not in name and "paged" not in name else nullcontext():
        observe(CALLS[name].fn, CALLS[name].inputs(19, grad))


@pytest.mark.parametrize("name", CALLS)
def test_both_paths_give_the_same_bits(name):
    with Transparent():
        traced = observe(CALLS[name].fn, CALLS[name].inputs(19, True))
    assert_close(traced, observe(CALLS[name].fn, CALLS[name].inputs(19, True)), rtol=0, atol=0)


def test_autocast_is_off_inside_a_kernel_and_on_again_after_an_error():
    q, k, v = (x.bfloat16() for x in dense(40))
    want = fa.flash_attn_func(q, k, v, backend="vanilla")
    with torch.autocast("cpu"):
        assert torch.equal(fa.flash_attn_func(q, k, v, backend="vanilla"), want)
        with pytest.raises(ValueError, match="cache_seqlens"):
            fa.flash_attn_with_kvcache(q, k, v, cache_seqlens=99)
        assert torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("path", PATHS)
def test_the_profiler_shows_each_call_once(path):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile, PATHS[path]():
        fa.flash_attn_func(*dense(5))
        chunk_gated_delta_rule(*delta_rule_inputs())
    ours = [event for event in profile.events() if event.name.startswith("flash_attn_compat::")]
    outermost = [event.name.partition("::")[2] for event in ours if event.cpu_parent is None]
    assert outermost == ["forward", "delta_rule"]


def flops(function, *inputs):
    with FlopCounterMode(display=False) as counter:
        out = function(*inputs)
        if out.requires_grad:
            out.sum().backward()
    return counter.get_total_flops()


def test_flops_are_counted_as_for_matrix_products():
    q, k, v = torch.randn(3, 2, 10, 4, 8)
    forward = flops(lambda: scaled_dot_product_attention(*(x.transpose(1, 2).to("meta") for x in (q, k, v))))
    assert (
        flops(fa.flash_attn_func, q, k, v) == flops(fa.flash_attn_func, *(x.to("meta") for x in (q, k, v))) == forward
    )
    assert flops(fa.flash_attn_func, q.requires_grad_(), k, v) == forward * 7 // 2  # two products, then five


def test_flops_of_a_ragged_batch_follow_its_lengths():
    q, k, v, offsets, longest = packed(19)
    each = [flops(fa.flash_attn_func, q[None, :n], k[None, :n], v[None, :n]) for n in offsets.diff().tolist()]
    assert flops(fa.flash_attn_varlen_func, q, k, v, offsets, offsets, longest, longest) == sum(each)


def test_flops_of_the_delta_rule():
    assert (
        flops(lambda *inputs: chunk_gated_delta_rule(*inputs)[0], *delta_rule_inputs()) == 3 * (2 * 9 * 2) * 2 * 8 * 8
    )


@pytest.mark.parametrize("path", [*PATHS, "compiled"])
@pytest.mark.parametrize("name", ["k_cache", "v", "alibi_slopes", "s_aux", "rotary_cos", "cache_seqlens"])
def test_a_meta_tensor_among_real_ones_raises(name, path):
    q, (k_cache, v_cache), (k, v), (cos, sin), lengths = cached(19)
    given = {"k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "rotary_cos": cos, "rotary_sin": sin}
    given |= {"cache_seqlens": lengths, "alibi_slopes": torch.rand(6), "s_aux": torch.rand(6)}
    given[name] = given[name].to("meta")
    function = fa.flash_attn_with_kvcache
    if path == "compiled":
        torch.compiler.reset()
        function = torch.compile(function, backend="eager")
    with PATHS.get(path, nullcontext)(), pytest.raises(Exception, match=f"{name} is on meta; it must be on q's device"):
        function(q, **given)


@pytest.mark.parametrize("path", PATHS)
def test_a_meta_tensor_raises_in_dense_calls_and_in_the_delta_rule(path):
    *inputs, beta = delta_rule_inputs()
    with PATHS[path](), pytest.raises(ValueError, match="alibi_slopes is on meta"):
        fa.flash_attn_func(*dense(5), alibi_slopes=torch.ones(6, device="meta"))
    with PATHS[path](), pytest.raises(ValueError, match="beta is on meta"):
        chunk_gated_delta_rule(*inputs, beta.to("meta"))


@pytest.mark.parametrize("path", PATHS)
def test_errors_use_the_names_of_the_signature(path):
    q, k, v = dense(5)
    with PATHS[path](), pytest.raises(ValueError, match=r"page_table\[1, 0\] = 7"):
        fa3.flash_attn_with_kvcache(q, k, v, page_table=torch.tensor([[0], [7], [1]]))
    q, k, v, offsets, longest = packed(19)
    with PATHS[path](), pytest.raises(ValueError, match="q_v has shape"):
        vllm.flash_attn_varlen_func(q, k, v, longest, offsets, longest, offsets, q_v=q[1:])
