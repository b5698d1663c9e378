"""The route for Apple's GPUs, on the CPU over a stand-in for SDPA's Metal kernels."""

from dataclasses import replace
from functools import cache
from importlib.resources import files

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import flash_attn_compat as fa
from flash_attn_compat._backends.pytorch import pieces
from flash_attn_compat._core.attention.op import ATTENTION
from flash_attn_compat._core.attention.request import Request
from flash_attn_compat.flash_attn_interface import (
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
)
from flash_attn_compat.ops.rms_norm import dropout_add_rms_norm
from tests.support import torch_stand_ins as stand_ins
from tests.support.attention import CASES, Case, prepare, run
from tests.support.attention.runner import assert_close

on_mps = pytest.mark.parametrize("machine", ["mps"], indirect=True)
on_any_release = pytest.mark.parametrize("machine", ["mps", "mps-2.12"], indirect=True)


@on_mps
@pytest.mark.parametrize(
    ("name", "backward", "lse", "launches"),
    [
        ("causal", True, False, 1),
        ("head-dim-111", True, False, 1),
        ("varlen-causal", True, False, 4),
        ("sinks", False, False, 1),
        ("decode-split", False, False, 1),
        ("sinks", True, False, 0),
        ("causal", False, True, 0),
        ("head-dim-320", False, False, 0),
    ],
)
def test_sdpa_serves_the_calls_that_need_no_lse(machine, name, backward, lse, launches):
    run(CASES[name], "torch", torch.bfloat16, backward=backward, lse=lse, may_decline=False)
    assert len(stand_ins.calls) == launches


@on_mps
def test_decoding_reads_the_cache_where_it_lies(machine):
    made, kwargs = prepare(replace(CASES["decode"], lengths=((1, 300),)), torch.half, lse=False)
    made.fn(**kwargs, backend="torch")
    ((_, _, k, v),) = stand_ins.calls
    assert (k.data_ptr(), v.data_ptr()) == (kwargs["k_cache"].data_ptr(), kwargs["v_cache"].data_ptr())


@pytest.mark.parametrize("machine", ["mps-2.12"], indirect=True)
@pytest.mark.parametrize("name", ["causal", "sinks", "decode-split", "varlen-uneven-window", "head-dim-v-larger"])
def test_earlier_releases_never_reach_sdpa(machine, name):
    run(CASES[name], "torch", torch.float16, lse=False, may_decline=False)
    assert not stand_ins.calls


class ShortSums(TorchDispatchMode):
    """Longer ones are wrong on M1 and M2 GPUs."""

    products = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default):
            self.products += 1
            assert args[0].shape[-1] < 32767
        return func(*args, **(kwargs or {}))


@on_mps
@pytest.mark.parametrize("backend", ["torch", "vanilla"])
@pytest.mark.parametrize(("queries", "keys", "heads"), [(4, 40_000, 2), (20_000, 5, 2), (256, 5, 128)])
def test_no_product_sums_more_terms_than_an_m1_can(machine, backend, queries, keys, heads):
    q, k, v = torch.randn(1, queries, heads, 8), torch.randn(1, keys, 1, 8), torch.randn(1, keys, 1, 8)
    request = Request.of(q, k, v, softmax_scale=0.25, needs_lse=True, needs_grad=True, backend=backend)
    kernel, dout = ATTENTION.plan(request).kernel, torch.randn_like(q)
    with ShortSums() as sums:
        out, lse, _ = kernel.forward(request)
        found = out, *kernel.backward(request, out, lse, dout)[:3]
    assert sums.products
    exact = [x.double().requires_grad_() for x in (q, k, v)]
    expected = (exact[0] @ exact[1][0, :, 0].T / 4).softmax(-1) @ exact[2][0, :, 0]
    for got, want in zip(found, (expected, *torch.autograd.grad(expected, exact, dout.double())), strict=True):
        assert_close("a result", got, want, 1e-5)


@on_mps
def test_a_separate_backward_pass_uses_the_lse_that_it_is_given(machine):
    """As ring attention does: the output and the LSE are those of all the keys, and the pass gets half of them."""
    q, k, v, dout = torch.randn(4, 1, 40, 2, 32).unbind()
    options = {"dropout_p": 0.0, "softmax_scale": 0.2, "causal": False, "window_size_left": -1}
    options |= {"window_size_right": -1, "softcap": 0.0, "alibi_slopes": None}
    found = []
    for backend in "torch", "vanilla":
        with fa.use_backend(backend):
            out, lse, *_ = _flash_attn_forward(q, k, v, **options, return_softmax=False)
            half = q, k[:, :20], v[:, :20]
            found.append([torch.empty_like(x) for x in half])
            _flash_attn_backward(dout, *half, out, lse, *found[-1], **options, deterministic=False)
    torch.testing.assert_close(*found)


@on_mps
def test_traced_training_has_the_eager_gradients(machine):
    def attend(x):
        return fa.flash_attn_func(x, x, x, causal=True, backend="torch").square().sum()

    x = torch.randn(1, 40, 2, 32, requires_grad=True)
    torch.testing.assert_close(torch.func.grad(attend)(x), torch.autograd.grad(attend(x), x)[0])


class Watched(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest, self.operators, self.dtypes = 0, set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace != "aten":  # ours, whose body is watched too
            with self:
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        self.operators.add(func.__name__.removesuffix(".default"))
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor):
                self.dtypes.add(x.dtype)
                self.largest = max(self.largest, x.untyped_storage().nbytes())
        return result


def watch(case, backward, backend="torch"):
    """What a call and its backward pass do, and the bytes that autograd keeps between them."""
    (made, kwargs), saved = prepare(case, torch.bfloat16, backward=backward, lse=False), []
    with Watched() as watched, torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out = tree_leaves(made.fn(**kwargs, backend=backend))[0]
        if backward:
            out.backward(torch.ones_like(out))
    return watched, sum(x.nbytes for x in saved)


@on_any_release
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"causal": True, "sinks": True}, {"alibi": "head"}, {"window": (-1, 9)}], ids=str
)
def test_memory_is_linear_in_the_tokens(machine, options, backward, monkeypatch):
    tokens, heads, head_dim = 512, 2, 32
    monkeypatch.setattr(pieces, "MAX_SCORES", tokens * heads * head_dim)  # as many as q has elements
    case = Case(lengths=((tokens, tokens),), heads=(heads, heads), head_dim=head_dim, **options)
    watched, saved = watch(case, backward)
    q_in_fp32 = 4 * tokens * heads * head_dim  # a sixteenth of all the scores
    assert q_in_fp32 <= watched.largest <= 1.1 * q_in_fp32
    assert saved <= 2.1 * q_in_fp32  # q, k, v and the output in bf16, and perhaps the LSE


@cache
def operators_on_mps():
    """According to the table from which PyTorch is built."""
    yaml = pytest.importorskip("yaml")
    table = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text(encoding="utf-8")
    entries = {entry["func"].partition("(")[0]: entry for entry in yaml.load(table, yaml.CSafeLoader)}

    def has_kernel(entry):
        keys = ", ".join(entry.get("dispatch", ()))
        if "MPS" in keys or "Composite" in keys:
            return True
        return has_kernel(entries[entry["structured_delegate"]]) if "structured_delegate" in entry else not keys

    return {name for name, entry in entries.items() if has_kernel(entry)}


@on_mps
def test_every_operator_and_dtype_exists_on_mps(machine):
    served = "varlen-uneven-sinks", "alibi-causal", "chunk-window", "chunked-prefill-rotary"
    left_to_vanilla = "varlen-everything", "varlen-dropout", "decode-int8-token", "mask-plain"
    assert "_scaled_dot_product_flash_attention_for_cpu" not in operators_on_mps()
    for name in *served, *left_to_vanilla:
        for backward in {False, CASES[name].differentiable}:
            watched, _ = watch(CASES[name], backward, "torch" if name in served else "vanilla")
            assert not watched.operators - operators_on_mps(), name
            assert torch.float64 not in watched.dtypes, name


@on_mps
def test_so_do_those_of_the_separate_backward_pass_and_of_the_norms(machine):
    x, offsets = torch.randn(9, 2, 8, requires_grad=True), torch.tensor([0, 9], dtype=torch.int32)
    tensors = *[x.detach()] * 5, torch.ones(2, 9), *torch.empty(3, 9, 2, 8), offsets, offsets
    with Watched() as watched, fa.use_backend("torch"):
        _flash_attn_varlen_backward(*tensors, 9, 9, 0.0, 0.5, True, -1, -1, 0.0, None, False)
        dropout_add_rms_norm(x, x, torch.ones(8), None, 0.1, 1e-5).sum().backward()
    assert not watched.operators - operators_on_mps()
