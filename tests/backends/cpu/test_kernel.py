"""What the CPU kernel promises beyond the conformance suite."""

import math
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import flash_attn_compat as fa
from tests.support.attention import CASES, Case, prepare, random_case, random_masked_case, run


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("queries", [1, 40])
def test_every_finite_value_is_read_exactly(dtype, queries, instruction_set):
    bits = torch.arange(256**dtype.itemsize).to(torch.int16 if dtype.itemsize == 2 else torch.int8)
    v = bits.view(dtype).view(-1, 1, 1, 64)
    quantized = dtype.itemsize == 1
    q = torch.zeros(len(v), queries, 1, 64, dtype=torch.float32 if quantized else dtype)
    out = fa.flash_attn_func(q, q[:, :1], v, v_scale=torch.ones(()) if quantized else None, backend="cpu")
    # Denormals of fp32 count as zero.
    torch.testing.assert_close(out.float(), v.float().expand_as(out), rtol=0, atol=2.0**-126, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_output_rounds_to_nearest_even(dtype, instruction_set):
    scale = torch.cat([torch.randn(4096) * 10 ** torch.linspace(-9, 6, 4096), 1 + torch.arange(4096) / 4096])
    q, v = torch.zeros(1, 1, 1, 16, dtype=dtype), torch.ones(1, 1, 1, len(scale), dtype=torch.int8)
    assert torch.equal(fa.flash_attn_func(q, q, v, v_scale=scale, backend="cpu").flatten(), scale.to(dtype))


@pytest.mark.parametrize("name", ["q", "k", "v"])
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_nan_in_a_real_token_reaches_the_output(name, queries, dtype, instruction_set):
    inputs = {name: torch.ones(1, queries if name == "q" else 700, 1, 32, dtype=dtype) for name in "qkv"}
    inputs[name][0, 0, 0, 0] = math.nan
    assert fa.flash_attn_func(**inputs, backend="cpu")[0, 0, 0, 0].isnan()


@pytest.mark.parametrize("seed", range(24))
def test_random_calls_that_span_the_largest_tiles(seed):
    case = (random_case if seed % 2 else random_masked_case)(seed)
    lengths = tuple((queries + 20, keys + 400 + 30 * seed) for queries, keys in case.lengths)
    run(replace(case, lengths=lengths), "cpu", torch.bfloat16, may_decline=False)


def attention_with_bf16_weights(q, k, v, tile):
    """In float64, but each weight is rounded as flash-attn does it: relative to the largest score up to its tile."""
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) * q.shape[-1] ** -0.5
    so_far = torch.stack([part.amax(-1) for part in scores.split(tile, -1)], -1).cummax(-1).values
    so_far = so_far[..., torch.arange(k.shape[1]) // tile]
    weights = (scores - so_far).exp().bfloat16() * (so_far - scores.logsumexp(-1, keepdim=True)).exp()
    return torch.einsum("bhqk,bkhd->bqhd", weights, v.double())


@pytest.mark.parametrize("outlier", [0, 10, 30, 60, 1000])
@pytest.mark.parametrize(("q_size", "k_size"), [(1, 1), (4, 4), (30, 30), (1e-25, 1e25), (1e-15, 1e15), (0, 1)])
def test_bf16_prefill_errs_little_more_than_its_output_must(outlier, q_size, k_size, instruction_set):
    q, k, v = torch.randn(3, 1, 600, 1, 72).unbind()
    q[..., 0] += outlier
    k[..., 1] += outlier
    q, k, v = (q[:, :300] * q_size).bfloat16(), (k * k_size).bfloat16(), v.bfloat16()
    if instruction_set in ("avx512_bf16", "amx", "neon_bf16"):  # their products take only bf16
        want = attention_with_bf16_weights(q, k, v, tile=256 if instruction_set == "neon_bf16" else 512)
    else:
        want = fa.flash_attn_func(q.double(), k.double(), v.double(), backend="vanilla")
    error = (fa.flash_attn_func(q, k, v, backend="cpu") - want).norm()
    assert error <= 1.1 * (want.bfloat16() - want).norm() + 1e-5 * want.norm()


@pytest.mark.parametrize("later", [1e4, math.inf, math.nan])
def test_a_later_key_changes_no_bit_of_a_causal_output(later, instruction_set):
    q, k, v = torch.randn(3, 1, 200, 2, 64).bfloat16().unbind()
    want = fa.flash_attn_func(q, k, v, causal=True, backend="cpu")
    k[:, 150] = later
    assert torch.equal(fa.flash_attn_func(q, k, v, causal=True, backend="cpu")[:, :150], want[:, :150])


@pytest.mark.parametrize("storage", ["int8", "int4"])
@pytest.mark.parametrize("name", ["q", "k_scale", "v_scale"])
def test_nan_survives_the_integer_products(storage, name, instruction_set):
    stored, scale = fa.quantize_kv(torch.ones(1, 200, 1, 64), storage)
    inputs = {"q": torch.ones(1, 1, 1, 64, dtype=torch.bfloat16), "k_scale": scale.clone(), "v_scale": scale}
    inputs[name][0, 0, 0, 0] = math.nan
    assert fa.flash_attn_func(k=stored, v=stored, **inputs, backend="cpu").isnan().all()


@pytest.mark.parametrize("storage", ["", "int8", "int4", "fp8"])
@pytest.mark.parametrize("head_dim", [40, 72, 136])
def test_decode_with_rows_that_end_within_a_vector(storage, head_dim, instruction_set):
    for group, dtype in (1, torch.float16), (3, torch.bfloat16), (7, torch.bfloat16):
        case = replace(CASES["decode-pages-16"], heads=(2 * group, 2), head_dim=head_dim, quantized=storage)
        run(case, "cpu", dtype, may_decline=False)


def test_decode_with_a_window_that_ends_anywhere_in_a_run_of_tokens(instruction_set):
    for keys in range(200, 217):
        run(Case("cache", ((2, keys),), window=(100, 0)), "cpu", torch.float32, may_decline=False)


@pytest.mark.parametrize("backend", ["cpu", "vanilla"])
@pytest.mark.parametrize("form", ["block_indices", "block_mask"])
def test_blocks_that_nothing_selects_are_never_read(backend, form):
    q, k, v = torch.randn(3, 1, 64, 2, 16).unbind()
    kept = {"block_indices": torch.tensor([3, 0]).expand(1, 64, 1, 2), "block_mask": torch.eye(4)[[0, 3]].sum(0) > 0}
    selection = kept[form] if form == "block_indices" else kept[form].expand(1, 1, 4, 4)
    want = fa.flash_attn_func(q, *(torch.cat([x[:, :16], x[:, 48:]], 1) for x in (k, v)))
    k[:, 16:48] = v[:, 16:48] = math.nan
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    out = fa.flash_attn_func(*leaves, **{form: selection}, block_size=16, backend=backend)
    torch.testing.assert_close(out, want)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.sum(), leaves))


LONG = Case(lengths=((1300, 1300),), heads=(2, 1), head_dim=16)


@pytest.mark.parametrize(
    "case",
    [
        replace(LONG, causal=True, dropout=0.1),
        replace(LONG, window=(700, 100), sparse="mask", block=(100, 200)),
        replace(LONG, sparse="indices", block=(300, 300)),
        replace(LONG, layout="varlen", lengths=((900, 1400), (3, 2000), (700, 700))),
        replace(CASES["decode-split"], lengths=((1, 9000), (1, 0), (1, 5000)), heads=(10, 5), page_size=16),
        replace(CASES["decode-split"], lengths=((4, 9000),), heads=(16, 1), window=(4000, 0), softcap=5.0),
        replace(CASES["decode-split"], lengths=((2, 9000),), sparse="indices", block=(2048, 2048)),
    ],
)
@pytest.mark.parametrize("count", [1, 5])
def test_long_calls_are_shared_among_threads(case, count, threads):
    threads(count)
    run(case, "cpu", torch.float32, may_decline=False)


def test_gradients_have_the_same_bits_on_any_number_of_threads(threads):
    call, kwargs = prepare(replace(LONG, causal=True), torch.float32, backward=True, lse=False)
    out = call.fn(**kwargs, backend="cpu")
    results = []
    for count in 1, 2, 2, 5:
        threads(count)
        results.append(
            torch.stack([x[:, :, 0] for x in torch.autograd.grad(out, [kwargs[n] for n in "qkv"], out, True)])
        )
    assert all(torch.equal(result, results[0]) for result in results)


MEMORY = """
import resource, sys, torch, flash_attn_compat as fa
def peak(): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
q, k, v = (torch.randn(1, 32768, 1, 32, requires_grad=True) for _ in "qkv")
pages, table = torch.ones(4096, 16, 8, 128, dtype=torch.int8), torch.arange(4096)[None]
fa.flash_attn_func(q[:, :9], k[:, :9], v[:, :9]).sum().backward()
before, one = peak(), torch.ones(())
fa.flash_attn_with_kvcache(torch.ones(1, 1, 8, 128), pages, pages, block_table=table, k_scale=one, v_scale=one)
print(peak() - before)
for backend in "cpu", "vanilla":
    fa.flash_attn_func(q, k, v, causal=True, window_size=(256, 0), backend=backend).sum().backward()
print(peak() - before)
"""


def test_memory_is_linear_and_a_cache_is_never_copied():
    printed = subprocess.run([sys.executable, "-c", MEMORY], capture_output=True, text=True, check=True).stdout
    decode_mib, training_mib = map(float, printed.split())
    assert decode_mib < 16  # the cache holds 64
    assert training_mib < 380
