"""The kernel's own append stores the same bits as the one in PyTorch's operators, which defines the stored formats."""

import random

import pytest
import torch
from torch.testing import assert_close

import flash_attn_compat as fa
from flash_attn_compat import fa3
from flash_attn_compat._backends import cpu
from flash_attn_compat._core.attention import rotary

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
STORED = {"int8": torch.int8, "int4": torch.int32, "fp8": torch.float8_e4m3fn}


def strided(x, rng):
    """The same values, perhaps with two axes exchanged in memory."""
    a, b = rng.choices(range(x.dim()), k=2)
    return x.transpose(a, b).contiguous().transpose(a, b)


def random_cache(rng, shape, dtype):
    storage = rng.choice([None, *STORED] if shape[-1] % 8 == 0 else [None, "int8", "fp8"])
    if storage is None:
        return strided(torch.randn(shape).to(dtype), rng), None
    tokens = rng.choice([shape[:2], shape[:2], (1, 1), (shape[0], 1)])
    scale = 0.01 + 0.1 * torch.rand(*tokens, rng.choice([1, shape[2]]), rng.choice([1, 1, shape[3]]))
    scale = strided(scale.to(rng.choice([*FLOATS, torch.float64])), rng)
    return strided(fa.quantize_kv(torch.randn(shape), storage, scale=scale)[0], rng), scale


def random_call(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype, batch, heads_k, new = rng.choice(FLOATS), rng.randint(1, 3), rng.randint(1, 3), rng.choice([1, 1, 3, 40])
    dim, dim_v = rng.choices([3, 8, 22, 64, 200], k=2)
    rows, slots = (batch * 16, 4) if rng.random() < 0.5 else (batch, 64)
    q, k, v = (torch.randn(batch, new, *shape) for shape in ((2 * heads_k, dim), (heads_k, dim), (heads_k, dim_v)))
    call = {name: strided(x.to(dtype), rng) for name, x in {"q": q, "k": k, "v": v}.items()}
    call["k_cache"], call["k_scale"] = random_cache(rng, (rows, slots, heads_k, dim), dtype)
    call["v_cache"], call["v_scale"] = random_cache(rng, (rows, slots, heads_k, dim_v), dtype)
    call |= {"cache_seqlens": torch.randint(3, 25, (batch,)), "causal": rng.random() < 0.5}
    if slots == 4:
        call["block_table"] = torch.randperm(rows).view(batch, -1)
    elif rng.random() < 0.5:
        call |= {"cache_batch_idx": torch.randperm(batch), "cache_leftpad": torch.randint(0, 4, (batch,))}
    if rng.random() < 0.6:
        angles, table = 7 * torch.rand(64, rng.randint(1, dim // 2)), rng.choice(FLOATS)
        call |= {"rotary_cos": strided(angles.cos().to(table), rng), "rotary_sin": angles.sin().to(table)}
        call["rotary_interleaved"] = rng.random() < 0.5
    return call


def assert_appends_alike(function, make_call, outputs=True):
    ours, theirs = make_call(), make_call()
    out, expected = function(**ours, backend="cpu"), function(**theirs, backend="vanilla")
    for name in "k_cache", "v_cache", "k_scale", "v_scale":
        if ours.get(name) is not None:
            assert_close(ours[name].double(), theirs[name].double(), rtol=0, atol=0, equal_nan=True, msg=name)
    if outputs:
        tolerance = max(1e-5, 2 * torch.finfo(out.dtype).eps)
        assert_close(out, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("seed", range(150))
def test_random_appends(seed):
    assert_appends_alike(fa.flash_attn_with_kvcache, lambda: random_call(seed))


@pytest.mark.parametrize("storage", STORED)
@pytest.mark.parametrize("scale", [1.0, -0.37, 0.0, torch.nan, "token"])
def test_every_fp16_value_is_quantised_alike(storage, scale):
    """That includes each tie, the subnormals, the infinities and NaN."""
    values = torch.arange(2**16).short().view(torch.float16).view(1, 256, 1, 256)
    if scale != "token":  # a shared scale refuses the others
        values = values.nan_to_num(torch.nan if storage == "fp8" else 0)

    def make_call():
        call = {"q": values[:, :1], "k": values, "v": values.transpose(1, 3), "cache_seqlens": 0}
        for name in "kv":
            call[f"{name}_cache"], own = fa.quantize_kv(torch.zeros(values.shape), storage, granularity="token")
            call[f"{name}_scale"] = own if scale == "token" else torch.tensor(scale)
        return call

    assert_appends_alike(fa.flash_attn_with_kvcache, make_call, outputs=False)


@pytest.mark.parametrize("backend", ["cpu", "vanilla"])
def test_autograd_learns_of_the_scales_that_were_written_and_of_no_others(backend):
    q, cache = torch.randn(2, 1, 2, 8), torch.zeros(2, 2, 4, 2, 8, dtype=torch.int8)
    shared, own = torch.ones((), requires_grad=True), torch.ones(2, 4, 2, 1, requires_grad=True)
    losses = shared.square(), own.square().sum()
    fa.flash_attn_with_kvcache(q, *cache, q, q, cache_seqlens=0, k_scale=shared, v_scale=own, backend=backend)
    assert torch.autograd.grad(losses[0], shared) == (2,)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        losses[1].backward()


@pytest.mark.parametrize("causal", [False, True])
def test_packed_tokens_with_positions_of_their_own(causal):
    def make_call():
        torch.manual_seed(0)
        angles = 7 * torch.rand(20, 4)
        return {
            "q": torch.randn(7, 4, 16), "cu_seqlens_q": torch.tensor([0, 4, 4, 6]), "max_seqlen_q": 4,
            "k": torch.randn(9, 2, 16), "v": torch.randn(9, 2, 16), "cu_seqlens_k_new": torch.tensor([0, 5, 8, 8]),
            "k_cache": torch.randn(3, 10, 2, 16), "v_cache": torch.randn(3, 10, 2, 16), "causal": causal,
            "cache_seqlens": torch.tensor([5, 0, 10]), "rotary_seqlens": torch.tensor([15, 3, 9]),
            "rotary_cos": angles.cos(), "rotary_sin": angles.sin(),
        }  # fmt: skip

    assert_appends_alike(fa3.flash_attn_with_kvcache, make_call)


def assert_rotates_alike(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    tokens, dim = rng.choice([(1, 1), (3, 5), (2, 70), (9,)]), rng.choice([2, 7, 16, 40, 64, 131])
    x = strided(torch.randn(*tokens, rng.randint(1, 3), dim).to(rng.choice(FLOATS)), rng)
    x[..., 0, rng.randrange(dim)] = rng.choice([0, torch.inf, torch.nan])
    shape = *rng.choice([tokens, tokens[-1:]]), rng.choice([dim // 2, rng.randint(1, dim // 2)])
    arguments = x, *(strided(torch.randn(shape).to(rng.choice(FLOATS)), rng) for _ in "cs"), rng.random() < 0.5
    assert_close(rotary.rotate_on_cpu(*arguments), rotary.rotate(*arguments), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("instruction_set", cpu.instruction_sets())
def test_the_rotation_by_itself(instruction_set):
    assert rotary.rotate_on_cpu is not rotary.rotate
    with cpu.use_instruction_set(instruction_set):
        for seed in range(60):
            assert_rotates_alike(seed)
