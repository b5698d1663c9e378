"""Tests that every generation must pass. Each test module imports them, and says what it declines in `declines`."""

import copy
from dataclasses import replace

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat import fa3, vllm
from tests.support.attention import CASES, prepare, random_case, run
from tests.support.attention.runner import TOLERANCE, assert_close

from . import arithmetic

DTYPES = [torch.float16, torch.bfloat16]
__all__ = [
    "test_a_kernels_own_error_is_unchanged",
    "test_cases",
    "test_index_variations",
    "test_inputs_are_not_copied",
    "test_misaligned_tensors",
    "test_one_query_each_with_empty_sequences",
    "test_pages_with_lengths",
    "test_random_calls",
    "test_rotary_append",
]


def none_can_serve(case):
    negative = case.scale is not None and case.scale <= 0
    # With dropout the suite asks for the mask, and FA2 draws one of its own.
    return bool(case.quantized or case.descales or case.sparse or case.dropout or negative or case.head_dim > 256)


def served(case, dtype, **options):
    call, kwargs = prepare(case, dtype, **options)
    return fa.explain(call.fn, **kwargs, backend="flash_attn").backend is not None


def randn(*shape):
    return torch.randn(*shape).half()


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def agrees_with_vanilla(fn, **kwargs):
    """Compares the results, any gradients, and what the call wrote into its arguments."""
    outcomes = []
    for backend in "flash_attn", "vanilla":
        own = copy.deepcopy(kwargs)
        result = fn(**own, backend=backend)
        found = list(result[:2]) if isinstance(result, tuple) else [result]
        tensors = [x for x in own.values() if torch.is_tensor(x)]
        if leaves := [x for x in tensors if x.requires_grad]:
            dout = torch.randn(found[0].shape, generator=torch.Generator().manual_seed(0))
            found += torch.autograd.grad(found[0], leaves, dout.to(found[0].dtype))
        assert found[0].is_contiguous()
        outcomes.append([x.detach().double() for x in (*found, *tensors)])
    tolerance = 2 * TOLERANCE[found[0].dtype]
    for index, (got, want) in enumerate(zip(*outcomes, strict=True)):
        special = ~(got.isfinite() & want.isfinite())
        torch.testing.assert_close(got[special], want[special], equal_nan=True)
        assert_close(f"tensor {index}", got.nan_to_num(0, 0, 0), want.nan_to_num(0, 0, 0), tolerance)


@pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("name", CASES)
def test_cases(request, name, training):
    case, dtype = CASES[name], DTYPES[training]
    if none_can_serve(case) or request.module.declines(case, lse=training):
        assert not served(case, dtype, backward=training and case.differentiable, lse=training)
    else:
        run(case, "flash_attn", dtype, backward=training, lse=training, may_decline=False)


@pytest.mark.parametrize("seed", range(90))
def test_random_calls(request, seed):
    case, training = replace(random_case(seed), quantized="", sparse="", dropout=0.0, qv=False), seed % 3 > 0
    case = replace(case, descales=False)
    if request.module.declines(case, lse=training):
        case = replace(case, page_size=0, leftpad=False, batch_idx=False, alibi="", window=(-1, -1))
        case = replace(case, chunk=0, unused_queries=0)
    run(case, "flash_attn", DTYPES[seed % 2], backward=training, lse=training, may_decline=False)


@pytest.mark.parametrize("name", ["gqa", "strides-heads_first", "varlen", "decode", "decode-pages-256"])
def test_inputs_are_not_copied(name, gpu):
    gpu(80)
    call, kwargs = prepare(CASES[name], torch.half, lse=False)
    call.fn(**kwargs, backend="flash_attn")
    ((_, args, named),) = arithmetic.calls
    assert [x.data_ptr() for x in args[:3]] == [kwargs[name].data_ptr() for name in call.tensors], named


@pytest.mark.parametrize("name", ["varlen-uneven-causal", "decode-append", "speculative"])
@pytest.mark.parametrize("vary", [torch.Tensor.long, lambda x: x.repeat_interleave(2, -1)[..., ::2]])
def test_index_variations(name, vary, gpu):
    if name == "speculative":
        gpu(80)
    call, kwargs = prepare(CASES[name], torch.half)
    indices = {key: vary(x) for key, x in kwargs.items() if torch.is_tensor(x) and x.dtype == torch.int32}
    agrees_with_vanilla(call.fn, **kwargs | indices)


@pytest.mark.parametrize("cu_seqlens_q", [(0, 1, 2, 3), (1, 2, 2, 3), (0, 0, 1, 2), (0, 1, 1, 1), (0, 0, 0, 0)])
@pytest.mark.parametrize("total", [3, 5])
def test_one_query_each_with_empty_sequences(cu_seqlens_q, total):
    q, k, v = (randn(n, heads, 32).requires_grad_() for n, heads in ((total, 6), (30, 2), (30, 2)))
    agrees_with_vanilla(
        fa.flash_attn_varlen_func, q=q, k=k, v=v, cu_seqlens_q=ints(*cu_seqlens_q), cu_seqlens_k=ints(0, 9, 9, 28),
        max_seqlen_q=1, max_seqlen_k=19, causal=True, return_attn_probs=True,
    )  # fmt: skip


@pytest.mark.parametrize("cu_seqlens_q", [(0, 7, 12), (0, 1, 2)])
def test_pages_with_lengths(cu_seqlens_q, gpu, request):
    """vLLM's call. The table has a spare row."""
    gpu(80)
    if "fa2" in request.module.__name__ and cu_seqlens_q[1] > 1:
        pytest.skip("declined, as test_fa2.py checks")
    check_pages_with_lengths(cu_seqlens_q)


def check_pages_with_lengths(cu_seqlens_q):
    agrees_with_vanilla(
        vllm.flash_attn_varlen_func, q=randn(13, 4, 32), k=randn(5, 256, 2, 32), v=randn(5, 256, 2, 32),
        cu_seqlens_q=ints(*cu_seqlens_q), max_seqlen_q=cu_seqlens_q[1], seqused_k=ints(300, 40), max_seqlen_k=300,
        block_table=ints([3, 1], [4, -1], [0, 2]), causal=True,
    )  # fmt: skip


APPENDS = {
    "plain": {},
    "causal": {"causal": True, "rotary_interleaved": False},
    "window": {"window_size": (5, 0)},
    "wide-window": {"window_size": (-1, 9)},
    "window-past-the-cache": {"window_size": (40, -1)},
    "window-hides-new-keys": {"window_size": (1, 0), "k": randn(2, 8, 2, 32), "v": randn(2, 8, 2, 32)},
    "fp32-table": {"rotary_cos": torch.rand(40, 8), "rotary_sin": torch.rand(40, 8)},
    "narrow-table": {"rotary_cos": randn(40, 4), "rotary_sin": randn(40, 4)},
    "short-table": {"rotary_cos": randn(25, 8), "rotary_sin": randn(25, 8)},
    "strided-table": {"rotary_cos": randn(8, 40).T, "rotary_sin": randn(8, 40).T},
    "strided-tokens": {"k": randn(2, 3, 32, 2).mT, "rotary_cos": None, "rotary_sin": None},
    "strided-cache": {"k_cache": randn(3, 40, 32, 2).mT},
    "one-length": {"cache_seqlens": torch.tensor(4, dtype=torch.int32)},
    "sinks": {"s_aux": torch.randn(4), "return_softmax_lse": True},
}


def append_call(name):
    torch.manual_seed(0)
    return {
        "q": randn(2, 3, 4, 32), "k_cache": randn(3, 40, 2, 32), "v_cache": randn(3, 40, 2, 32),
        "k": randn(2, 3, 2, 32), "v": randn(2, 3, 2, 32), "cache_seqlens": ints(20, 0),
        "rotary_cos": randn(40, 8), "rotary_sin": randn(40, 8),
    } | copy.deepcopy(APPENDS[name])  # fmt: skip


@pytest.mark.parametrize("name", APPENDS)
def test_rotary_append(name):
    agrees_with_vanilla(fa.flash_attn_with_kvcache, **append_call(name))


def test_misaligned_tensors():
    kwargs = append_call("plain") | {"rotary_cos": None, "rotary_sin": None}
    for name in "q", "k", "v", "k_cache", "v_cache":
        x = kwargs[name]
        shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)
        for layout in shifted, x.mT.contiguous().mT:
            agrees_with_vanilla(fa.flash_attn_with_kvcache, **kwargs | {name: layout})


def check_fused_append(position_of_new_k):
    kwargs = append_call("causal")
    fa.flash_attn_with_kvcache(**kwargs, backend="flash_attn")
    ((_, args, _),) = arithmetic.calls
    assert args[0] is kwargs["q"] and args[position_of_new_k] is kwargs["k"]

    before = kwargs["k_cache"].clone()
    for change, message in [
        ({"cache_seqlens": ints(0, 38)}, "must not exceed the capacity"),
        ({"k": randn(2, 3, 1, 32)}, "k has shape"),
        ({"v_cache": randn(1, 40, 2, 32).expand(3, -1, -1, -1)}, "v_cache is an expanded view"),
    ]:
        with pytest.raises(ValueError, match=message):
            fa.flash_attn_with_kvcache(**kwargs | change, backend="flash_attn")
    assert len(arithmetic.calls) == 1 and torch.equal(kwargs["k_cache"], before)


def check_used_tokens():
    """FA3's seqused_q and seqused_k, over packed and over padded tensors."""
    used = {"seqused_q": ints(4, 0, 9), "seqused_k": ints(11, 5, 0), "causal": True, "return_attn_probs": True}
    for shape, offsets in ((40,), ints(0, 12, 24, 36)), ((3, 12), None):
        q, k, v = (randn(*shape, heads, 64).requires_grad_() for heads in (4, 2, 2))
        agrees_with_vanilla(
            fa3.flash_attn_varlen_func, q=q, k=k, v=v, cu_seqlens_q=offsets, cu_seqlens_k=offsets,
            max_seqlen_q=12, max_seqlen_k=12, s_aux=torch.randn(4), **used,
        )  # fmt: skip


def check_qv():
    agrees_with_vanilla(
        fa3.flash_attn_with_kvcache, q=randn(2, 3, 16, 64), qv=randn(2, 3, 16, 512), k_cache=randn(2, 30, 1, 64),
        v_cache=randn(2, 30, 1, 512), cache_seqlens=ints(30, 7), causal=True, return_softmax_lse=True,
    )  # fmt: skip


def test_a_kernels_own_error_is_unchanged(monkeypatch):
    error = RuntimeError("CUDA error: no kernel image is available for execution on the device")

    def fail(*args):
        raise error

    monkeypatch.setattr(arithmetic.Softmax, "forward", fail)
    with pytest.raises(RuntimeError) as caught:
        fa.flash_attn_func(*(randn(1, 4, 2, 32) for _ in "qkv"))
    assert caught.value is error and len(arithmetic.calls) == 1
