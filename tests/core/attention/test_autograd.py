import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import flash_attn_compat as fa
from flash_attn_compat import fa3
from tests.support.training_calls import CALLS, DIFFERENTIABLE, cached, dense, is_float, loss, observe


def causal(q, k, v):
    return fa.flash_attn_func(q, k, v, causal=True)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_checkpointing(name):
    call = CALLS[name]
    want = observe(call.fn, call.inputs(19, True))
    got = observe(lambda *args: checkpoint(call.fn, *args, use_reentrant=False), call.inputs(19, True))
    assert_close(got, want, rtol=0, atol=0)
    inputs = call.inputs(19, True)
    torch.manual_seed(0)
    checkpoint(lambda *args: loss(call.fn(*args)), *inputs, use_reentrant=True).backward()
    assert_close([x.grad for x in inputs if is_float(x)], want[1], rtol=0, atol=0)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_checkpoint_may_trace_its_first_pass_and_not_its_second(name):
    def counted(*args):
        with FlopCounterMode(display=False):
            return checkpoint(call.fn, *args, use_reentrant=False)

    call = CALLS[name]
    assert_close(observe(counted, call.inputs(19, True)), observe(call.fn, call.inputs(19, True)))


def test_compiled_checkpointing_repeats_dropout():
    def fn(*qkv):
        return fa.flash_attn_func(*qkv, 0.3).sin()

    compiled = torch.compile(
        lambda *qkv: checkpoint(fn, *qkv, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    inputs = CALLS["dense"].inputs(19, True)
    assert_close(observe(compiled, inputs), observe(fn, inputs))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_func_grad(name):
    call = CALLS[name]
    inputs = call.inputs(19)
    floats = tuple(index for index, x in enumerate(inputs) if is_float(x))
    torch.manual_seed(0)
    got = torch.func.grad(lambda *args: loss(call.fn(*args)), floats)(*inputs)
    assert_close(got, observe(call.fn, call.inputs(19, True))[1])


@pytest.mark.filterwarnings("error")
def test_transforms_compose():
    q, k, v = dense(5)

    def one(q, k, v):
        return loss(causal(q[None], k[None], v[None]))

    want = observe(causal, [q.clone().requires_grad_(), k, v])[1][0]
    assert_close(torch.vmap(torch.func.grad(one))(q, k, v), want)
    assert_close(torch.func.grad(lambda q: torch.vmap(one)(q, k, v).sum())(q), want)
    assert_close(
        observe(lambda q: torch.vmap(causal)(q[:, None], k[:, None], v[:, None]), [q.requires_grad_()])[1][0], want
    )
    rows = torch.func.jacrev(lambda q: causal(q, k, v).sin().sum((1, 2, 3)))(q)
    assert_close(rows.sum(0), want)


def test_func_grad_compiles():
    fn, inputs = torch.func.grad(lambda *qkv: loss(causal(*qkv))), dense(5)
    assert_close(torch.compile(fn, fullgraph=True, backend="aot_eager")(*inputs), fn(*inputs))


def test_gradients_through_vmap_repeat_dropout():
    q, k, v = dense(5)
    v.abs_().requires_grad_()  # so that the sums below do not cancel, which would leave only their rounding
    out = torch.vmap(lambda v: fa.flash_attn_func(q, k, v, 0.5), randomness="different")(v.expand(2, *v.shape))
    assert not torch.equal(out[0], out[1])
    assert_close((torch.autograd.grad(out.sum(), v)[0] * v).sum(), out.sum())  # the output is linear in v


@pytest.mark.parametrize("name", [name for name in DIFFERENTIABLE if name != "fa3-combine"])
def test_autocast_equals_casting_by_hand(name):
    call = CALLS[name]

    def by_hand(*args):
        return call.fn(*(x.bfloat16() if is_float(x) and x.dim() > 1 else x for x in args))

    with torch.autocast("cpu", torch.bfloat16):
        got = observe(call.fn, call.inputs(19, True))
    assert tree_leaves(got)[0].dtype == torch.bfloat16
    assert_close(got, observe(by_hand, call.inputs(19, True)), rtol=0, atol=0)


@pytest.mark.parametrize("fn", [fa.flash_attn_with_kvcache, fa3.flash_attn_with_kvcache])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_under_autocast_the_query_follows_the_cache(fn, dtype):
    q, cache, new, _, lengths = cached(19)
    caches = cache.to(dtype, copy=True), cache.to(dtype, copy=True)
    with torch.autocast("cpu", torch.bfloat16):
        got = fn(q.bfloat16(), *caches[0], *new, cache_seqlens=lengths)
    want = fn(q.bfloat16().to(dtype), *caches[1], *new.to(dtype), cache_seqlens=lengths)
    assert_close((got, caches[0]), (want, caches[1]), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["varlen", "kvcache"])
def test_autocast_compiles(name):
    call = CALLS[name]
    with torch.autocast("cpu", torch.bfloat16):
        got = observe(torch.compile(call.fn, fullgraph=True, backend="aot_eager"), call.inputs(19, True))
        assert_close(got, observe(call.fn, call.inputs(19, True)))


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"window_size": (1, 1), "softcap": 1.5, "alibi_slopes": torch.tensor([0.3, 0.1])},
        {"dropout_p": 0.3},
        {"block_mask": torch.tensor([[[[1, 0], [1, 1]]]], dtype=torch.bool), "block_size": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_gradcheck(options):
    def fn(q, k, v, sinks):
        torch.manual_seed(1)
        return fa.flash_attn_func(q, k, v, s_aux=sinks, backend="vanilla", **options)

    torch.manual_seed(0)
    shapes = (1, 4, 2, 2), (1, 3, 1, 2), (1, 3, 1, 2), (2,)
    assert torch.autograd.gradcheck(fn, [torch.randn(x, dtype=torch.float64, requires_grad=True) for x in shapes])


def test_gradcheck_through_the_lse():
    def fn(q, k, v, sinks):
        return fa3.flash_attn_func(q, k, v, causal=True, s_aux=sinks, return_attn_probs=True, backend="vanilla")

    torch.manual_seed(0)
    shapes = (1, 4, 2, 2), (1, 3, 1, 2), (1, 3, 1, 2), (2,)
    assert torch.autograd.gradcheck(fn, [torch.randn(x, dtype=torch.float64, requires_grad=True) for x in shapes])


@pytest.mark.parametrize("backend", ["cpu", "vanilla"])
@pytest.mark.parametrize(("dlse", "size"), [(1e5, 0.1), (1.0, 1.0), (2e-8, 1e4)])
def test_the_gradient_of_the_lse_need_not_fit_fp16(dlse, size, backend):
    q, k = (torch.randn(1, 9, 2, 4) / size).half().requires_grad_(), (torch.randn(1, 9, 2, 4) * size).half()
    (dlse * fa3.flash_attn_func(q, k, k, return_attn_probs=True, backend=backend)[1].sum()).backward()
    weights = (torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) / 2).softmax(-1)
    want = dlse * torch.einsum("bhqk,bkhd->bqhd", weights, k.double()) / 2
    assert (q.grad - want).abs().max() < 2e-3 * want.abs().max()


def test_an_empty_row_gets_zero_gradients_even_through_its_lse():
    k, q, _ = (x[:, :, :2].requires_grad_() for x in dense(5))  # the first of six queries sees none of five keys
    out, lse = fa3.flash_attn_func(q, k, k, causal=True, return_attn_probs=True)
    assert lse[..., 0].eq(-math.inf).all()
    dq, dk = torch.autograd.grad((out, lse), (q, k), (torch.ones_like(out), torch.ones_like(lse)))
    assert dq[:, 0].eq(0).all() and dq.isfinite().all() and dk.isfinite().all()


def test_a_second_derivative_raises():
    q, k, v = dense(5)
    with pytest.raises(NotImplementedError, match=r"no second derivative; pin .*vanilla"):
        torch.func.grad(lambda q: torch.func.grad(lambda q: loss(causal(q, k, v)))(q).sum())(q)
    (dq,) = torch.autograd.grad(causal(q.requires_grad_(), k, v).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match=r"no second derivative; pin .*vanilla"):
        dq.sum().backward()


def test_a_forward_derivative_raises():
    q, k, v = dense(5)
    with pytest.raises(NotImplementedError, match=r"no forward-mode derivative .* pin .*vanilla"):
        torch.func.jvp(lambda q: causal(q, k, v), (q,), (q,))
    with (
        forward_ad.dual_level(),
        pytest.raises(NotImplementedError, match=r"no forward-mode derivative .* pin .*vanilla"),
    ):
        causal(forward_ad.make_dual(q, q.clone()), k, v)


@pytest.mark.parametrize("name", ["kvcache", "kvcache-quantized", "fa3-kvcache", "vllm-paged", "vllm-kvcache"])
def test_gradients_through_a_cache_raise(name):
    q, *rest = CALLS[name].inputs(19)
    with pytest.raises(NotImplementedError, match="no gradient through"):
        observe(CALLS[name].fn, [q.requires_grad_(), *rest])


@pytest.mark.parametrize("dropout_p", [-0.1, 1.0, 1.5, math.nan])
def test_dropout_p_out_of_range_raises(dropout_p):
    with pytest.raises(ValueError, match=r"dropout_p is .* at least 0 and less than 1"):
        fa.flash_attn_func(*dense(5), dropout_p)
