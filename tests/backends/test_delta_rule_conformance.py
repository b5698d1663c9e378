import pytest
import torch

from flash_attn_compat import explain
from flash_attn_compat._core.delta_rule.op import DELTA_RULE
from flash_attn_compat.linear import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from tests.support.delta_rule import CASES, Case, prepare, random_case, recurrence, run
from tests.support.delta_rule.cases import assert_close

BACKENDS = [backend.name for backend in DELTA_RULE.backends if backend.serves("cpu")]
PER_TOKEN = ("q", "k", "v", "g", "beta")


def test_the_oracle_by_hand():
    """S = 2 * 0.5 = 1, then 1 + 0.5 * (3 - 1) = 2; S = 2 * 0.25 = 0.5, then 0.5 + 2 * (5 - 2 * 0.5) = 8.5."""
    q, k, v = torch.tensor([[1.0, 2], [1, 2], [3, 5]]).view(3, 1, 2, 1, 1)
    g, beta = torch.tensor([[0.5, 0.25], [0.5, 1]], dtype=torch.float64).view(2, 1, 2, 1)
    out, state = recurrence(q, k, v, g.log(), beta, initial_state=torch.full((1, 1, 1, 1), 2.0))
    assert [*out.flatten().tolist(), state.item()] == pytest.approx([2, 17, 8.5])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_outputs_states_and_gradients(case, backend):
    assert explain(case.function, **prepare(case), backend=backend).backend == backend
    run(case, backend, grad=True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", range(24))
def test_random_calls(seed, backend):
    run(random_case(seed), backend, (torch.float32, torch.bfloat16, torch.float16)[seed % 3], grad=seed < 9)


@pytest.mark.parametrize("seed", range(100, 106))
def test_float64(seed):
    run(random_case(seed), "vanilla", torch.float64, grad=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_split_anywhere_changes_nothing(backend):
    call = prepare(Case("split", batch=1, seqlen=70, heads=4, initial_state=True, l2norm=True))
    call |= {"output_final_state": True, "backend": backend}
    whole, final = chunk_gated_delta_rule(**call)
    for split in range(71):
        head, state = chunk_gated_delta_rule(**call | {name: call[name][:, :split] for name in PER_TOKEN})
        rest = {name: call[name][:, split:] for name in PER_TOKEN}
        tail, state = chunk_gated_delta_rule(**call | rest | {"initial_state": state})
        assert_close("out", torch.cat([head, tail], 1), whole, 1e-5)
        assert_close("state", state, final, 1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", PER_TOKEN)
def test_a_nan_reaches_its_token_and_no_earlier_one(backend, name):
    call = prepare(Case("nan", batch=1, seqlen=20))
    call[name][0, 9] = torch.nan
    out, _ = chunk_gated_delta_rule(**call, backend=backend)
    assert out[0, :9].isfinite().all() and out[0, 9].isnan().all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_prefill_then_decode_equals_one_call(backend):
    call = prepare(Case("generate", seqlen=90, heads=4, l2norm=True)) | {"output_final_state": True, "backend": backend}
    whole, final = chunk_gated_delta_rule(**call)
    out, state = chunk_gated_delta_rule(**call | {name: call[name][:, :75] for name in PER_TOKEN})
    for t in range(75, 90):
        token = {name: call[name][:, t : t + 1] for name in PER_TOKEN}
        step, state = fused_recurrent_gated_delta_rule(**call | token, initial_state=state)
        out = torch.cat([out, step], 1)
    assert_close("out", out, whole, 1e-5)
    assert_close("state", state, final, 1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seqlen", [0, 1, 40])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_gates_and_state_may_have_any_float_dtype(backend, seqlen, dtype):
    call = prepare(Case("mixed", initial_state=True, seqlen=seqlen))
    call |= {name: call[name].to(dtype) for name in ("g", "beta", "initial_state")}
    out, state = chunk_gated_delta_rule(**call, output_final_state=True, backend=backend)
    assert state.dtype == torch.float32 and state.data_ptr() != call["initial_state"].data_ptr()
    for actual, expected in zip((out, state), recurrence(**call), strict=True):
        assert_close("result", actual, expected, 2e-5)
