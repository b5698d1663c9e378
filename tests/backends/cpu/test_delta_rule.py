"""The C++ kernel's own paths: each instruction set, both forms, and the ways of sharing work among threads."""

from dataclasses import replace

import pytest
import torch

from flash_attn_compat.linear import chunk_gated_delta_rule
from tests.support.delta_rule import CASES, Case, prepare, random_case, run

pytestmark = pytest.mark.usefixtures("instruction_set")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_cases(dtype):
    for case in CASES if dtype == torch.float32 else map(random_case, range(200, 212)):
        run(case, "cpu", dtype)


@pytest.mark.parametrize("seqlen", [1, 6, 7, 16, 17, 33])
def test_both_forms_with_whole_and_partial_vectors(seqlen):
    for size in 1, 48, 67:
        case = Case("edge", batch=1, seqlen=seqlen, head_dim=size, head_dim_v=size, initial_state=True, l2norm=True)
        run(case, "cpu")
        run(replace(case, strided=True), "cpu", torch.bfloat16)


@pytest.mark.parametrize("seqlen", [1, 2])
def test_states_too_large_for_the_caches(seqlen):
    sizes = {"batch": 5, "heads_k": 1, "heads": 13, "head_dim": 128, "head_dim_v": 128}
    run(Case("large", seqlen=seqlen, recurrent=True, initial_state=True, **sizes), "cpu")


def test_the_result_does_not_depend_on_the_threads(threads):
    """With more threads than heads, they share a head's columns."""
    case = Case("wide", lengths=(60, 1, 0, 3), heads_k=1, heads=1, head_dim=40, head_dim_v=150, initial_state=True)
    call = prepare(case) | {"output_final_state": True, "backend": "cpu"}
    threads(1)
    expected = chunk_gated_delta_rule(**call)
    threads(4)
    torch.testing.assert_close(chunk_gated_delta_rule(**call), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["q", "k", "v", "g", "beta"])
def test_a_nan_reaches_its_token_and_no_earlier_one(name):
    call = prepare(Case("nan", batch=1, seqlen=20))
    call[name][0, 9] = torch.nan
    out, _ = chunk_gated_delta_rule(**call, backend="cpu")
    assert out[0, :9].isfinite().all() and out[0, 9].isnan().all()


@pytest.mark.parametrize("seqlen", [1, 20])
def test_broadcast_inputs(seqlen):
    call = prepare(Case("broadcast", seqlen=seqlen, initial_state=True))
    views = {name: call[name][:1, :1].expand_as(call[name]) for name in ("q", "k", "v", "g", "beta", "initial_state")}
    expected = chunk_gated_delta_rule(**{name: x.contiguous() for name, x in views.items()}, output_final_state=True)
    torch.testing.assert_close(chunk_gated_delta_rule(**views, output_final_state=True), expected, rtol=0, atol=0)
