"""Every tile fits its GPU. A kernel that does not would load fewer tiles ahead, or be declined."""

import os
import random
from dataclasses import replace
from itertools import product

import pytest
import torch
import triton

from tests.support.attention import Case
from tests.vendors.triton.compiler import SHARED_KIB, Allocator

TRAIN = Case(lengths=((70, 70),), heads=(2, 1), causal=True, softcap=9.0, alibi="head", dropout=0.1)
PREFILL = Case("cache", ((70, 70), (70, 70)), heads=(2, 1), causal=True, page_size=16)
DECODE = replace(PREFILL, lengths=((1, 70), (1, 70)))
CALLS = {
    "train": TRAIN,
    "train-unaligned": replace(TRAIN, strides="sliced"),
    **{
        f"{name}{variant}": replace(case, **options)
        for name, case in {"prefill": PREFILL, "decode": DECODE}.items()
        for variant, options in {
            "": {},
            "-qv": {"qv": True},
            "-int8": {"quantized": "int8", "granularity": "channel"},
            "-int4": {"quantized": "int4", "granularity": "element"},
            "-fp8": {"quantized": "fp8"},
        }.items()
    },
}
HEADS = [("bfloat16", n) for n in (64, 128, 256, 512)] + [("float32", n) for n in (32, 64, 128, 256)]
SETTINGS = [(arch, name, *head) for arch, name, head in product(SHARED_KIB, CALLS, HEADS)]
if not os.environ.get("EVERYTHING"):
    # Each table's tiles for head sizes 64 and 128, on the GPU that has the least room for them, and two of the rest.
    COMMON = product(("sm_80", "sm_89", "sm_90", "gfx942"), ("train", "decode"), ["bfloat16"], (64, 128))
    SETTINGS = [*COMMON, *random.Random(triton.__version__).sample(SETTINGS, 2)]


@pytest.mark.parametrize(("arch", "name", "dtype", "head_dim"), SETTINGS)
def test_tiles_fit(arch, name, dtype, head_dim, kernels_of):
    kernels = kernels_of(replace(CALLS[name], head_dim=head_dim), arch, getattr(torch, dtype), Allocator)
    assert kernels
    for kernel in kernels:
        assert 0 < kernel.shared <= SHARED_KIB[arch] * 1024 and kernel.tensor_memory <= 512, kernel
