"""Each case runs in one dtype with one architecture's tiles. EVERYTHING=1 runs every pairing, and more of the calls."""

import os
from itertools import cycle, product

import pytest
import torch

from tests.support.attention import CASES, MASK_CASES, Case, random_case, random_masked_case, run, tile_edge_cases

EVERYTHING = bool(os.environ.get("EVERYTHING"))
DTYPES = ["float16", "bfloat16", "float32"]
ARCHS = ["sm_90", "sm_80", "sm_120", "gfx942"]
NAMED = CASES | dict(list(MASK_CASES.items())[:: 1 if EVERYTHING else 3])


def settings(cases):
    if EVERYTHING:
        return list(product(cases, DTYPES, ARCHS))
    return list(zip(cases, cycle(DTYPES), cycle(ARCHS)))


def check(case, dtype, arch, interpret):
    work = max(case.head_dim, case.head_dim_v) * case.heads[0] * sum(q * k for q, k in case.lengths)
    if not EVERYTHING and work > 10**6:  # larger tiles take the interpreter less time
        arch, dtype = "sm_90", dtype.replace("32", "16")
    interpret(arch)
    dtype = torch.float16 if max(case.head_dim, case.head_dim_v) > 256 else getattr(torch, dtype)  # too wide for fp32
    run(case, "triton", dtype, may_decline=False)


@pytest.mark.parametrize(("name", "dtype", "arch"), settings(NAMED))
def test_cases(name, dtype, arch, interpret):
    check(NAMED[name], dtype, arch, interpret)


@pytest.mark.parametrize("generate", [random_case, random_masked_case])
@pytest.mark.parametrize(("seed", "dtype", "arch"), settings(range(100 if EVERYTHING else 3)))
def test_random_calls(generate, seed, dtype, arch, interpret):
    check(generate(seed), dtype, arch, interpret)


@pytest.mark.parametrize("beyond", [-2, -1, 0, 1])
@pytest.mark.parametrize("edge", ["length", "diagonal", "window"])
def test_the_edges_of_tiles(edge, beyond, interpret):
    """The tiles have 64 rows or keys. One hidden key, or one hidden row, must be enough to bring in the mask."""
    interpret()
    size = 64 + beyond
    lengths, options = {
        "length": ((size, size), {}),
        "diagonal": ((130, 129 + size), {"causal": True}),
        "window": ((200, 200), {"window": (128 + size, -1)}),
    }[edge]
    run(Case(lengths=(lengths,), heads=(1, 1), head_dim=16, **options), "triton", torch.float16, may_decline=False)


@pytest.mark.parametrize("case", list(tile_edge_cases())[:: 1 if EVERYTHING else 5])
def test_masks_at_the_edges_of_tiles(case, interpret):
    check(case, "float16", "sm_90", interpret)
