"""The C++ kernel's own paths: each instruction set, both forms, and the ways of sharing work among threads."""

from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
import torch

from flash_attn_compat._backends import cpu
from flash_attn_compat.linear import chunk_gated_delta_rule
from tests.support.delta_rule import CASES, Case, prepare, random_case, run
from tests.support.delta_rule.cases import INPUTS

# The other instruction sets run one of these builds' code, because the delta rule uses only fp32.
BUILDS = [name for name in cpu.instruction_sets() if name in ("baseline", "avx2", "avx512")]
pytestmark = [
    pytest.mark.usefixtures("instruction_set"),
    pytest.mark.parametrize("instruction_set", BUILDS, indirect=True),
]
LONG = Case("long", lengths=(270, 5), heads_k=1, head_dim=40, head_dim_v=70, initial_state=True, l2norm=True)


def results(call, dout, dfinal_state):
    """The output, the final state and every gradient, by name."""
    leaves = {name: call[name].detach().requires_grad_() for name in INPUTS if name in call}
    out, state = chunk_gated_delta_rule(**call | leaves, output_final_state=True, backend="cpu")
    gradients = torch.autograd.grad([out, state], list(leaves.values()), [dout, dfinal_state])
    return {"out": out, "final_state": state, **dict(zip(leaves, gradients, strict=True))}


def with_output_gradients(case):
    call = prepare(case)
    return call, torch.randn_like(call["v"]), torch.randn_like(call["initial_state"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_cases(dtype):
    for case in CASES if dtype == torch.float32 else map(random_case, range(200, 212)):
        run(case, "cpu", dtype, grad=True)


@pytest.mark.parametrize("seqlen", [1, 6, 7, 16, 17, 33])
def test_both_forms_with_whole_and_partial_vectors(seqlen):
    for size in 1, 48, 67:
        # Normalising a single channel leaves a gradient that is nothing but rounding error.
        case = Case("edge", batch=1, seqlen=seqlen, head_dim=size, head_dim_v=size, initial_state=True, l2norm=size > 1)
        run(case, "cpu", grad=True)
        run(replace(case, strided=True), "cpu", torch.bfloat16, grad=True)


@pytest.mark.parametrize("seqlen", [1, 2])
def test_states_too_large_for_the_caches(seqlen):
    sizes = {"batch": 5, "heads_k": 1, "heads": 13, "head_dim": 128, "head_dim_v": 128}
    run(Case("large", seqlen=seqlen, recurrent=True, initial_state=True, **sizes), "cpu")


@pytest.mark.parametrize("count", [1, 16])
def test_a_sequence_of_several_segments(count, threads):
    """With many threads, it is cut into pieces."""
    threads(count)
    run(LONG, "cpu", grad=True)


@pytest.mark.parametrize("count", [2, 5, 32])
def test_the_bits_do_not_depend_on_the_threads(count, threads):
    """With more threads than heads, they share a head's columns, and in the backward pass its tokens."""
    inputs = with_output_gradients(replace(LONG, lengths=(700, 1, 0, 256, 3), head_dim_v=150))
    threads(1)
    expected = results(*inputs)
    threads(count)
    torch.testing.assert_close(results(*inputs), expected, rtol=0, atol=0)


@pytest.mark.parametrize("head_dim_v", [64, 75])
def test_the_bits_do_not_depend_on_the_batch(head_dim_v, threads):
    threads(4)
    lengths = (3, 300, 1, 17, 128)
    call, dout, dstate = with_output_gradients(replace(LONG, lengths=lengths, head_dim_v=head_dim_v))
    together = results(call, dout, dstate)
    del call["cu_seqlens"]
    for index, (start, stop) in enumerate(pairwise([0, *accumulate(lengths)])):

        def share(name, x, index=index, tokens=slice(start, stop)):
            return x[index, None] if name.endswith("state") else x[:, tokens] if torch.is_tensor(x) else x

        alone = results({name: share(name, x) for name, x in call.items()}, share("out", dout), share("state", dstate))
        torch.testing.assert_close(alone, {name: share(name, x) for name, x in together.items()}, rtol=0, atol=0)


def test_a_nan_in_the_output_gradient_reaches_earlier_tokens_of_its_sequence_alone():
    call, dout, dstate = with_output_gradients(replace(LONG, lengths=(40, 9)))
    dout[0, 30] = torch.nan
    found = results(call, dout, dstate)
    for name in "k", "v", "g", "beta":
        assert found[name][0, :31].isnan().all() and found[name][0, 40:].isfinite().all()


@pytest.mark.parametrize("seqlen", [1, 20])
def test_broadcast_inputs(seqlen):
    call, dout, dstate = with_output_gradients(Case("broadcast", seqlen=seqlen, initial_state=True))
    views = {name: call[name][:1, :1].expand_as(call[name]) for name in INPUTS}
    dout, dstate = (x[:1, :1, :1, :1].expand_as(x) for x in (dout, dstate))  # as from sum()
    expected = results({name: x.contiguous() for name, x in views.items()}, dout.contiguous(), dstate.contiguous())
    torch.testing.assert_close(results(views, dout, dstate), expected, rtol=0, atol=0)
