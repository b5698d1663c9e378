"""Each case runs in one dtype with one architecture's tiles. EVERYTHING=1 runs every pairing, and more random calls."""

import os
from dataclasses import replace
from itertools import cycle, product

import pytest
import torch

from tests.support.attention import CASES, random_case, run

EVERYTHING = bool(os.environ.get("EVERYTHING"))
DTYPES = ["float16", "bfloat16", "float32"]
ARCHS = ["sm_90", "sm_80", "sm_120", "gfx942"]


def settings(cases):
    if EVERYTHING:
        return list(product(cases, DTYPES, ARCHS))
    return list(zip(cases, cycle(DTYPES), cycle(ARCHS)))


def check(case, dtype, arch, interpret):
    work = max(case.head_dim, case.head_dim_v) * case.heads[0] * sum(q * k for q, k in case.lengths)
    interpret(arch if EVERYTHING or work < 10**7 else "sm_90")  # larger tiles take the interpreter less time
    dtype = torch.float16 if max(case.head_dim, case.head_dim_v) > 256 else getattr(torch, dtype)  # too wide for fp32
    run(case, "triton", dtype, may_decline=False)


@pytest.mark.parametrize(("name", "dtype", "arch"), settings([name for name in CASES if not CASES[name].sparse]))
def test_cases(name, dtype, arch, interpret):
    check(CASES[name], dtype, arch, interpret)


@pytest.mark.parametrize(("seed", "dtype", "arch"), settings(range(100 if EVERYTHING else 4)))
def test_random_calls(seed, dtype, arch, interpret):
    check(replace(random_case(seed), sparse=""), dtype, arch, interpret)
