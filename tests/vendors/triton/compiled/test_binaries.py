"""The kernels compile to binaries, use the matrix units, and are compiled once for all lengths."""

import os
import re
from dataclasses import replace
from itertools import product

import pytest
import torch
import triton

from flash_attn_compat._backends.triton import tiles
from tests.support.attention import Case
from tests.support.programs import python
from tests.vendors.triton.compiler import SHARED_KIB, Specializer
from tests.vendors.triton.machine_code import bad_descriptors

RAGGED = Case("varlen", ((70, 70), (5, 90)), heads=(6, 2), causal=True, head_dim=72)
DECODE = Case("cache", ((1, 300), (1, 7)), heads=(8, 2), head_dim=128, page_size=16)
# Between them, these take every branch that is decided at compile time.
CALLS = {
    "train": replace(RAGGED, window=(9, 0), softcap=5.0, alibi="batch", sinks=True, dropout=0.1),
    "decode": replace(DECODE, append=1, rotary="halves", tree="one"),
    "decode-fp8": replace(DECODE, quantized="fp8", granularity="head", leftpad=True, batch_idx=True),
    "decode-int4": replace(DECODE, quantized="int4", page_size=5),
    "decode-int8": replace(DECODE, quantized="int8", granularity="channel", page_size=0),
    "decode-qv": replace(DECODE, qv=True, head_dim=64, chunk=32),
    "prefill-descales": replace(RAGGED, descales=True, unused_queries=2, head_dim=64),
    "prefill-pages": replace(RAGGED, page_size=16, quantized="int8", granularity="element", head_dim=16),
    "train-masks": Case(lengths=((64, 64),), attn_mask="bk", attn_bias="hqk", key_ranges="spans", sparse="indices"),
}
WALKS = "attend", "query_gradients", "key_gradients"
MATRIX_INSTRUCTION = {"sm_90": "wgmma|mma.sync", "sm_100": "tcgen05|mma.sync", "gfx942": "v_mfma", "gfx1100": "v_wmma"}
if os.environ.get("EVERYTHING"):
    SETTINGS = list(product(CALLS, SHARED_KIB))
else:  # each call and each architecture, paired differently for each release of Triton
    ARCHS = ["gfx942", "sm_90", "sm_80", "gfx1100", "sm_120", "sm_100", "sm_89", "gfx1100", "sm_90"]
    if not triton.__version__.startswith("3.6"):
        ARCHS = ["sm_90", "gfx1100", "sm_89", "sm_80", "gfx942", "sm_120", "sm_100", "sm_80", "gfx942"]
    SETTINGS = list(zip(CALLS, ARCHS, strict=True))


@pytest.mark.parametrize(("name", "arch"), SETTINGS)
def test_it_compiles(name, arch, kernels_of):
    kernels = kernels_of(CALLS[name], arch, torch.float16 if arch in ("sm_89", "gfx1100") else torch.bfloat16)
    assert "attend" in [kernel.name for kernel in kernels]
    for kernel in kernels:
        assert kernel.kernel and kernel.metadata.shared <= SHARED_KIB[arch] * 1024
        assert arch != "sm_90" or not bad_descriptors(kernel.kernel)
    for code in (x.asm.get("ptx") or x.asm["amdgcn"] for x in kernels if x.name in WALKS):
        assert re.search(MATRIX_INSTRUCTION.get(arch, "mma.sync"), code)
        # Tiles are loaded ahead, 16 bytes at a time: also through pages, and with a head size of 72.
        if arch.startswith("sm_") and CALLS[name].granularity != "element":
            assert "cp.async.cg.shared.global" in code


@pytest.mark.skipif(not triton.__version__.startswith("3.6"), reason="its ptxas does not have the fault")
@pytest.mark.parametrize("avoided", [True, False])
def test_a_narrow_v_is_not_miscompiled_on_hopper(avoided, kernels_of, monkeypatch):
    if not avoided:
        monkeypatch.setattr(tiles, "least_channels", lambda *arguments: 16)
    (kernel,) = kernels_of(Case(head_dim_v=32, quantized="int8"), "sm_90")
    assert bool(bad_descriptors(kernel.kernel)) != avoided


@pytest.mark.parametrize(
    ("case", "queries"),
    [
        (CALLS["train"], (32, 77, 256)),
        (Case(heads=(3, 1), head_dim=40), (32, 77, 256)),
        (Case(heads=(3, 1), head_dim=7, strides="heads_first"), (32, 77, 256)),
        (CALLS["decode-int4"], (1, 2, 16)),
        (replace(DECODE, append=1, rotary="halves", key_ranges="spans"), (2, 3, 16)),
        (replace(CALLS["decode-fp8"], granularity="token", page_size=0), (1, 2, 16)),
    ],
)
def test_new_lengths_compile_nothing(case, queries, kernels_of):
    keys = set()
    for batch, (seqlen_q, seqlen_k) in product((1, 16), zip(queries, (1, 32, 999), strict=True)):
        keys |= set(kernels_of(replace(case, lengths=((seqlen_q, seqlen_k),) * batch), "sm_80", how=Specializer))
    assert len(keys) == len({name for name, _ in keys}) > 1


def test_importing_the_package_and_using_the_cpu_leave_triton_alone():
    program = "import sys, torch, flash_attn_compat as fa; fa.flash_attn_func(*torch.ones(3, 1, 2, 1, 8))"
    assert python("-c", f"{program}; print('triton' in sys.modules)").stdout.strip() == "False"
