"""The FlashAttention-3 and vLLM signatures, against the float64 oracle."""

import inspect
import math
from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

import flash_attn_compat as fa
from flash_attn_compat import fa3, vllm
from tests.support.attention import oracle

FP8 = torch.float8_e4m3fn
CU = torch.tensor([0, 5, 6, 15], dtype=torch.int32)
LENGTHS = torch.tensor([11, 0, 9], dtype=torch.int32)


@pytest.fixture(params=["cpu", "vanilla"])
def backend(request):
    with fa.use_backend(request.param):
        yield


def dense():
    return torch.randn(3, 9, 4, 16), torch.randn(3, 12, 2, 16), torch.randn(3, 12, 2, 16)


def paged():
    """Ragged queries, K and V pages, and their table."""
    return torch.randn(15, 4, 16), *torch.randn(2, 12, 5, 2, 16), torch.randperm(12).view(3, 4).int()


def ragged(x):
    return [x[start:end] for start, end in pairwise(CU.tolist())]


def gathered(pages, table, lengths):
    return [pages[row].flatten(0, 1)[:length] for row, length in zip(table, lengths, strict=True)]


def expected(qs, ks, vs, causal=False, window=(-1, -1), **options):
    """The sequences' outputs and LSEs, laid end to end."""
    results = [
        oracle.attention(q, k, v, oracle.visible(len(q), len(k), causal, window), **options)
        for q, k, v in zip(qs, ks, vs, strict=True)
    ]
    return torch.cat([out for out, _ in results]).float(), torch.cat([lse for _, lse in results], 1).float()


@pytest.mark.parametrize("causal", [False, True])
def test_attention_chunk(backend, causal):
    q, k, v = dense()
    out, lse = fa3.flash_attn_func(q, k, v, 0.2, causal, attention_chunk=5, return_attn_probs=True)
    mask = oracle.visible(9, 12, causal) & ((torch.arange(9)[:, None] + 3) // 5 == torch.arange(12) // 5)
    assert_close((out[1], lse[1]), oracle.attention(q[1], k[1], v[1], mask, 0.2), check_dtype=False, atol=1e-5, rtol=0)


def test_qv_and_each_dialect_s_default_scale(backend):
    q, k, _ = dense()
    v, qv = torch.randn(3, 12, 2, 24), torch.randn(3, 9, 4, 24)
    joined = torch.cat([q, qv], -1), torch.cat([k, v], -1), v
    assert_close(fa3.flash_attn_func(q, k, v, qv=qv).flatten(0, 1), expected(*joined, scale=40**-0.5)[0])
    q, k, v, qv = (x.flatten(0, 1) for x in (q, k, v, qv))
    got = vllm.flash_attn_varlen_func(q, k, v, 9, torch.arange(4) * 9, 12, torch.arange(4) * 12, q_v=qv)
    assert_close(got, expected(*joined, scale=16**-0.5)[0])


@pytest.mark.parametrize("dtypes", [(FP8, FP8), (torch.float32, FP8), (torch.float32, torch.float32)], ids=str)
@pytest.mark.parametrize("given", ["qkv", "q", "k", "v", ""])
def test_descales(backend, dtypes, given):
    tensors = [x.to(dtype) for x, dtype in zip(dense(), (*dtypes, dtypes[1]), strict=True)]
    descales = {name: torch.rand(3, 2) + 0.5 for name in given}
    out = fa3.flash_attn_func(*tensors, **{f"{name}_descale": x for name, x in descales.items()})
    values = [
        x.float() * descales.get(name, torch.ones(3, 2)).repeat_interleave(x.shape[2] // 2, 1)[:, None, :, None]
        if x.dtype is FP8
        else x
        for name, x in zip("qkv", tensors, strict=True)
    ]
    want = expected(*values)[0]
    assert out.dtype == (torch.bfloat16 if dtypes[0] is FP8 else torch.float32)
    assert_close(out.flatten(0, 1).float(), want, rtol=0, atol=want.abs().max() * (2**-7 if dtypes[0] is FP8 else 1e-5))


def test_a_descale_broadcasts():
    q, k, v = dense()
    k = k.to(FP8)
    assert_close(fa3.flash_attn_func(q, k, v, k_descale=torch.tensor(2.0)), fa.flash_attn_func(q, k.float() * 2, v))


@pytest.mark.parametrize("packed", [False, True])
def test_seqused_hides_nan_from_the_output_and_the_gradients(backend, packed):
    q, k, v = dense()
    used_q, used_k = torch.tensor([4, 9, 0], dtype=torch.int32), LENGTHS
    for x, used in (q, used_q), (k, used_k), (v, used_k):
        x[torch.arange(x.shape[1]) >= used[:, None]] = math.nan
        x.requires_grad_()
    if packed:
        args = *(x.flatten(0, 1) for x in (q, k, v)), torch.arange(4) * 9, torch.arange(4) * 12, 9, 12
    else:
        args = q, k, v, None, None, None, None
    out = fa3.flash_attn_varlen_func(*args, used_q, used_k, causal=True).view(q.shape)
    parts = [[row[:n] for row, n in zip(x, used, strict=True)] for x, used in ((q, used_q), (k, used_k), (v, used_k))]
    want, real = expected(*parts, causal=True)[0], torch.arange(9) < used_q[:, None]
    assert_close(out[real], want)
    assert out[~real].eq(0).all()
    assert_close(torch.autograd.grad(out.sum(), (q, k, v)), torch.autograd.grad(want.sum(), (q, k, v)))


def test_both_packings_of_qkv():
    q, k, v = torch.randn(2, 9, 4, 16), *torch.randn(2, 2, 9, 2, 16)
    options = {"causal": True, "window_size": (4, 0), "softcap": 2.0, "softmax_scale": 0.4}
    got = fa3.flash_attn_qkvpacked_func(torch.cat([q, k, v], 2), num_heads_q=4, **options)
    assert_close(got, fa.flash_attn_func(q, k, v, **options))
    qkv = torch.randn(2, 9, 3, 4, 16)
    assert_close(fa3.flash_attn_qkvpacked_func(qkv, **options), fa.flash_attn_qkvpacked_func(qkv, **options))


def test_ragged_queries_append_to_pages_at_their_own_rotary_positions(backend):
    q, k_pages, v_pages, table = paged()
    k, v = torch.randn(2, 15, 2, 16)
    angles, first = torch.rand(30, 8) * 6, torch.tensor([2, 20, 7], dtype=torch.int32)

    def turned(x):
        turns = torch.cat([angles[start : start + n] for start, n in zip(first, CU.diff(), strict=True)])[:, None]
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (8, 2))) * (1j * turns).exp()).flatten(-2)

    keys, values = (
        list(map(torch.cat, zip(gathered(pages, table, LENGTHS), ragged(new), strict=True)))
        for pages, new in ((k_pages, turned(k)), (v_pages, v))
    )
    metadata = fa3.get_scheduler_metadata(3, 9, 20, 4, 2, 16, LENGTHS, cu_seqlens_q=CU, page_size=5)
    out, lse, *_ = fa3.flash_attn_with_kvcache(
        q, k_pages, v_pages, k, v, None, angles.cos(), angles.sin(), LENGTHS, None, None, table, CU, CU, 9, first,
        causal=True, scheduler_metadata=metadata, return_softmax_lse=True,
    )  # fmt: skip
    assert_close((out, lse), expected(ragged(turned(q)), keys, values, causal=True))
    assert_close(gathered(k_pages, table, LENGTHS + CU.diff()), keys)


def test_an_fp8_cache_stores_new_tokens_as_they_are(backend):
    q, k_cache, v_cache = (x.to(FP8) for x in dense())
    k, v = torch.randn(2, 3, 1, 2, 16).to(FP8)
    descale = torch.full((3, 2), 0.5)
    out = fa3.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=11, k_descale=descale)
    assert torch.equal(k_cache[:, 11:].float(), k.float()) and torch.equal(v_cache[:, 11:].float(), v.float())
    assert_close(out, fa3.flash_attn_func(q, k_cache, v_cache, k_descale=descale))


@pytest.mark.parametrize(("fa_version", "empty"), [(2, math.inf), (3, -math.inf), (4, -math.inf)])
def test_the_call_that_vllm_makes(backend, fa_version, empty):
    q, k_pages, v_pages, table = paged()
    buffer, sinks, one = torch.full((20, 4, 16), 7.0), torch.randn(4), torch.ones(()).expand(3, 2)
    out, metadata = buffer[:15], vllm.get_scheduler_metadata(3, 9, 11, 4, 2, 16, LENGTHS)
    assert vllm.is_fa_version_supported(fa_version) and vllm.fa_version_unsupported_reason(fa_version) is None
    for s_aux in None, sinks:
        got, lse = vllm.flash_attn_varlen_func(
            q=q, k=k_pages, v=v_pages, out=out, cu_seqlens_q=CU, max_seqlen_q=9, seqused_k=LENGTHS, max_seqlen_k=11,
            softmax_scale=0.3, causal=True, alibi_slopes=None, window_size=[4, 0], block_table=table, softcap=5,
            scheduler_metadata=metadata, fa_version=fa_version, q_descale=one, k_descale=one, v_descale=one,
            num_splits=0, s_aux=s_aux, return_softmax_lse=True,
        )  # fmt: skip
        cache = (gathered(pages, table, LENGTHS) for pages in (k_pages, v_pages))
        want, want_lse = expected(ragged(q), *cache, True, (4, 0), scale=0.3, softcap=5, sinks=s_aux)
        assert got is out and buffer[15:].eq(7).all()
        assert_close((got, lse), (want, want_lse.masked_fill(want_lse.isinf(), empty)))


def test_vllm_s_kvcache_equals_fa2_s():
    q, *caches = dense()
    copies, new, out = [x.clone() for x in caches], torch.randn(2, 3, 1, 2, 16), torch.empty_like(q)
    options = {"cache_seqlens": LENGTHS, "alibi_slopes": torch.rand(4), "causal": True, "return_softmax_lse": True}
    _, lse = vllm.flash_attn_with_kvcache(q, *caches, *new, **options, out=out)
    assert_close(((out, lse), caches), (fa.flash_attn_with_kvcache(q, *copies, *new, **options), copies))


def test_vllm_s_argument_order():
    assert " ".join(list(inspect.signature(vllm.flash_attn_varlen_func).parameters)[:25]) == (
        "q k v max_seqlen_q cu_seqlens_q max_seqlen_k cu_seqlens_k seqused_k q_v dropout_p softmax_scale causal "
        "window_size softcap alibi_slopes deterministic return_attn_probs block_table return_softmax_lse out "
        "scheduler_metadata q_descale k_descale v_descale num_splits"
    )


def test_the_cpu_kernel_serves_the_dialects():
    q, k_pages, v_pages, table = paged()
    fp8 = [x.to(FP8) for x in (q, k_pages, v_pages)]
    routes = [
        fa.explain(fa3.flash_attn_func, *dense(), qv=torch.randn(3, 9, 4, 16), attention_chunk=4),
        fa.explain(fa3.flash_attn_with_kvcache, *fp8, cache_seqlens=LENGTHS, page_table=table, cu_seqlens_q=CU),
        fa.explain(
            vllm.flash_attn_varlen_func, *fp8, 9, CU, 11, None, LENGTHS, block_table=table, v_descale=q[0, 0, 0]
        ),
    ]
    assert [route.backend for route in routes] == ["cpu"] * 3


@pytest.mark.parametrize("empty", [-math.inf, math.inf])
def test_combine_equals_one_call_and_skips_empty_parts(empty):
    q, k, v = dense()
    q.requires_grad_()
    parts = [fa3.flash_attn_func(q, k[:, s], v[:, s], return_attn_probs=True) for s in (slice(5), slice(5, None))]
    parts.append((torch.full_like(q, math.nan), torch.full((3, 4, 9), empty)))
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    out, lse = fa3.flash_attn_combine(outs, lses.mT)
    want, want_lse = fa3.flash_attn_func(q, k, v, return_attn_probs=True)
    assert_close((out, lse.mT), (want, want_lse))
    assert_close(torch.autograd.grad(out.sin().sum(), q), torch.autograd.grad(want.sin().sum(), q))

    buffer = torch.ones(q.shape, dtype=torch.bfloat16)
    out, lse = fa3.flash_attn_combine(outs[2:], lses[2:].mT, buffer)
    assert out is buffer and out.eq(0).all() and lse.eq(-math.inf).all()
    assert fa3.flash_attn_combine(outs, lses.mT, out_dtype=torch.half)[0].dtype == torch.half
    with pytest.raises(ValueError, match=r"lse_partial has shape \(3, 3, 4, 9\).*seqlen = 9, heads = 4"):
        fa3.flash_attn_combine(outs, lses)


@pytest.mark.parametrize(
    "bad",
    [
        {"cp_world_size": 2},
        {"cp_tot_seqused_k": LENGTHS},
        {"mask_mod": print},
        {"block_sparse_tensors": ()},
        {"aux_tensors": []},
        {"dynamic_causal": torch.ones(3)},
        {"gather_kv_indices": torch.ones(14, 2).int()},
        {"gather_kv_valid_length": LENGTHS},
        {"output_scale": torch.ones(())},
        {"return_attn_probs": True},
        {"fa_version": 5},
        {"seqused_k": None},
        {"q_v": torch.ones(15, 4, 8)},
        {"k_descale": torch.ones(3, 4)},
        {"v_descale": 2.0},
        {"out": torch.ones(15, 4, 16).half()},
        {"out": torch.ones(1, 15, 4, 16)},
    ],
    ids=lambda bad: next(iter(bad)),
)
def test_vllm_names_what_it_cannot_honour(bad):
    q, k_pages, v_pages, table = paged()
    k_pages, v_pages = k_pages.to(FP8), v_pages.to(FP8)
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=rf"\b{next(iter(bad))} "):
        vllm.flash_attn_varlen_func(q, k_pages, v_pages, 9, CU, 11, block_table=table, **{"seqused_k": LENGTHS} | bad)


def test_errors_use_the_dialect_s_names_and_leave_the_cache_alone():
    q, k_pages, v_pages, table = paged()
    before, new = k_pages.clone(), torch.randn(2, 3, 1, 2, 16)
    args = q[:3, None], k_pages, v_pages, *new
    with pytest.raises(ValueError, match=r"^page_table\[0, 0\] = "):
        fa3.flash_attn_with_kvcache(*args, cache_seqlens=LENGTHS, page_table=table + 12)
    with pytest.raises(ValueError, match=r"^out has shape"):
        vllm.flash_attn_with_kvcache(*args, cache_seqlens=LENGTHS, block_table=table, out=q)
    assert torch.equal(k_pages, before)
    with pytest.raises(TypeError, match=r"^k has dtype torch\.float32; it must be that of k_cache"):
        fa3.flash_attn_with_kvcache(args[0], k_pages.to(FP8), v_pages.to(FP8), *new, cache_seqlens=0)
    with pytest.raises(ValueError, match=r"^num_heads_q is 3"):
        fa3.flash_attn_qkvpacked_func(torch.ones(1, 2, 8, 16), num_heads_q=3)
