"""The append kernel stores the same bits as the reference, and nothing outside its sequence's slots."""

import copy
from itertools import product

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat import fa3
from flash_attn_compat._backends.triton.launch import Appender
from flash_attn_compat._core.attention.request import Request
from tests.support.strays import STRAYS, check_strays

CPU = torch.device("cpu")
STORAGE = {"int8": (torch.int8, 24), "int4": (torch.int32, 3), "fp8": (torch.float8_e4m3fn, 24)}
SCALES = {"tensor": (), "head": (3, 1), "channel": (3, 24), "token": (4, 8, 3, 1), "slot": (4, 8, 1, 1)}


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def call(dtype=torch.float16, **changes):
    torch.manual_seed(0)
    shapes = {"q": (2, 3, 6), "k_cache": (4, 8, 3), "v_cache": (4, 8, 3), "k": (2, 3, 3), "v": (2, 3, 3)}
    tensors = {name: torch.randn(*shape, 24).to(dtype) for name, shape in shapes.items()}
    tables = {name: torch.randn(16, 6).to(dtype) for name in ("rotary_cos", "rotary_sin")}
    return tensors | tables | {"cache_seqlens": ints(4, 0)} | changes


def agrees_with_vanilla(interpreter, kwargs, function=fa.flash_attn_with_kvcache):
    got, want = copy.deepcopy(kwargs), copy.deepcopy(kwargs)
    outs = function(**got, backend="triton"), function(**want, backend="vanilla")
    torch.testing.assert_close(*outs, atol=0.03, rtol=0.02, equal_nan=True)
    for name in got.keys() & {"k_cache", "v_cache", "k_scale", "v_scale"}:
        torch.testing.assert_close(got[name].double(), want[name].double(), atol=0, rtol=0, equal_nan=True)
    assert [name for name, _ in interpreter.launched] == ["append", "attend"]


@pytest.mark.parametrize(
    "changes",
    [
        {"causal": True, "dtype": torch.bfloat16},
        {"rotary_interleaved": False, "dtype": torch.float32},
        {"rotary_cos": None, "rotary_sin": None, "cache_batch_idx": ints(3, 1), "cache_leftpad": ints(2, 0)},
        {"block_table": ints([2, 0], [3, -1]), "cache_seqlens": torch.tensor([6, 1]), "causal": True},
        {"rotary_cos": torch.randn(12, 16).T, "rotary_sin": torch.randn(16, 12), "cache_seqlens": 2},
        {"k": torch.randn(2, 3, 24, 3).half().mT, "rotary_interleaved": False},
    ],
    ids=lambda changes: "-".join(changes),
)
def test_rotary_and_layouts(changes, interpret):
    agrees_with_vanilla(interpret(), call(**changes))


def test_packed_tokens(interpret):
    kwargs = call(cu_seqlens_q=ints(1, 3, 5), cu_seqlens_k_new=ints(1, 1, 4), max_seqlen_q=2, rotary_seqlens=ints(9, 2))
    kwargs |= {name: kwargs[name].flatten(0, 1) for name in "qkv"} | {"causal": True}
    agrees_with_vanilla(interpret(), kwargs, fa3.flash_attn_with_kvcache)


def test_new_tokens_that_are_a_view_of_the_cache(interpret):
    kwargs = call()
    agrees_with_vanilla(interpret(), kwargs | {"k": kwargs["k_cache"][:2, 1:4], "v": kwargs["k_cache"][:2, 2:5]})


def quantized(kind, grain, scale_dtype=torch.float32):
    kwargs, (dtype, channels) = call(), STORAGE[kind]
    for name in "kv":
        kwargs[f"{name}_cache"] = torch.randint(-7, 7, (4, 8, 3, channels)).to(dtype)
        kwargs[f"{name}_scale"] = (torch.rand(SCALES.get(grain, (4, 8, 3, 24))) / 9 + 0.004).to(scale_dtype)
    return kwargs


@pytest.mark.parametrize(("kind", "grain"), list(product(STORAGE, [*SCALES, "element"])))
def test_quantising(kind, grain, interpret):
    kwargs = quantized(kind, grain, torch.float16 if grain in ("head", "slot") else torch.float32)
    kwargs["v"][0, 0] = 0
    agrees_with_vanilla(interpret("sm_80"), kwargs)


@pytest.mark.parametrize("kind", STORAGE)
def test_a_nan_stays_a_nan(kind, interpret):
    kwargs = quantized(kind, "token")
    kwargs["v"][0, 0, 1, 5] = torch.nan
    agrees_with_vanilla(interpret("sm_80"), kwargs)


def test_every_half_rounds_to_the_same_fp8(interpret):
    interpret()
    new = torch.arange(-(2**15), 2**15).short().view(torch.float16).view(1, 2, 128, 256)
    k, v = torch.zeros(2, *new.shape).to(torch.float8_e4m3fn)
    fields = {"k_new": new, "v_new": new, "k_scale": torch.ones(()), "v_scale": torch.ones(()), "seqused_k": ints(0)}
    Appender(CPU).forward(Request.of(new, k, v, **fields))
    want = new.float().clamp(-448, 448).where(new.isfinite(), torch.nan).to(k.dtype)
    torch.testing.assert_close(k.float(), want.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("name", STRAYS)
def test_a_token_without_a_slot_is_dropped(name, interpret):
    interpret()
    check_strays(Appender(CPU), name)
