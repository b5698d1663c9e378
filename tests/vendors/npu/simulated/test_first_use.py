"""Kernels that are wrong or raise, as some releases' do, are found by the first-use check. Right ones pass it."""

from dataclasses import replace

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat._core.dispatch import first_use, router
from tests.support.attention import CASES, Case, prepare, random_case, run
from tests.support.delta_rule import cases as linear
from tests.vendors.npu.simulated.test_delta_rule import CHUNK, NAMED, RECURRENT, on_device
from tests.vendors.npu.simulated.test_routes import FUSION, GRAD, INFER, SPARSE
from tests.vendors.npu.simulation.kernels import KERNELS
from tests.vendors.npu.simulation.machine import MACHINE, require

WINDOWED = Case("cache", ((1, 1500), (1, 40)), head_dim=128, page_size=128, window=(1023, 0))


@pytest.fixture(autouse=True)
def _checked(boot, monkeypatch):
    monkeypatch.setattr(router, "_warned", set())
    boot(checked=True)


@pytest.fixture
def spoil(monkeypatch):
    """Lets a fault change the arguments that an operator's kernel gets."""

    def patch(operator, fault):
        kernel = KERNELS[operator]
        monkeypatch.setitem(KERNELS, operator, lambda a: (fault(a), kernel(a))[1])

    return patch


def loses_keys(a):
    if hasattr(a, "actual_seq_lengths_kv"):
        a.actual_seq_lengths_kv = [min(length, 512) for length in a.actual_seq_lengths_kv]
    else:
        a.key, a.value = a.key[:, :512], a.value[:, :512]


def is_missing(a):
    require(False, "the kernel is not in libopapi.so")


def route_of(case, backward=False):
    call, kwargs = prepare(case, torch.bfloat16, "npu", backward)
    return fa.explain(call.fn, **kwargs)


@pytest.mark.parametrize(
    ("case", "operator", "fault", "problem"),
    [
        (replace(WINDOWED, window=(-1, -1)), INFER, loses_keys, "the output is wrong in"),
        (WINDOWED, INFER, lambda a: setattr(a, "pre_tokens", 2**31 - 1), "the output is wrong in"),
        (CASES["decode-int8-token"], INFER, is_missing, "Rejected: the kernel is not in libopapi.so"),
        (CASES["mask-large-blocks-full"], f"{SPARSE}_backward", is_missing, "Rejected"),
    ],
)
def test_another_operator_stands_in(spoil, case, operator, fault, problem):
    spoil(operator, fault)
    route = route_of(case, case.differentiable)
    assert route.backend == "npu" and f"failed its first-use check: {problem}" in str(route)
    MACHINE.forget()
    run(case, "npu", torch.bfloat16, "npu", may_decline=False)
    assert operator not in MACHINE.operators or case is WINDOWED  # where a window is not needed, it is right


def test_the_950_takes_the_16_bit_softmax_only_if_it_has_no_other(boot, spoil):
    spoil(SPARSE, lambda a: require(a.inner_precise == 4, "only 4"))
    boot("950", checked=True)
    run(CASES["mask-large-blocks-full"], "npu", torch.float16, "npu", backward=False, may_decline=False)
    assert (MACHINE.calls[0][1].inner_precise, MACHINE.calls[-1][1].inner_precise) == (0, 4)


@pytest.mark.parametrize(
    ("operator", "fault", "problem"),
    [(FUSION, loses_keys, "the output"), (GRAD, lambda a: setattr(a, "scale_value", 1.2 * a.scale_value), "dq")],
)
def test_another_backend_serves(spoil, operator, fault, problem):
    spoil(operator, fault)
    case, reason = Case(lengths=((3, 600),)), f"npu_fusion_attention failed its first-use check: {problem} is wrong"
    with pytest.warns(RuntimeWarning, match=reason):
        run(case, None, torch.bfloat16, "npu", may_decline=False)
    assert route_of(case, backward=True).declined["npu"][0].startswith(reason)
    call, kwargs = prepare(case, torch.bfloat16, "npu", backward=True)
    with pytest.raises(NotImplementedError, match=reason):
        call.fn(**kwargs, backend="npu")


@pytest.mark.parametrize("name", ["qwen_decode", "decode_first_token", "decode_varlen"])
def test_a_replaced_recurrent_kernel_gets_the_lengths_that_it_takes(boot, name):
    boot(checked=True, replaced_kernel=True)
    linear.run(NAMED[name], "npu", torch.bfloat16, "npu")
    operator, a = MACHINE.calls[-1]
    assert operator == RECURRENT and a.actual_seq_lengths[0] == 0


def test_a_kernel_that_skips_a_sequence(boot, spoil):
    spoil(RECURRENT, lambda a: a.value[:1].zero_())
    linear.run(NAMED["qwen_decode"], None, torch.bfloat16, "npu")
    assert MACHINE.operators[-1] == CHUNK
    boot(checked=True, release="2.9.0", chain=False)
    with pytest.warns(RuntimeWarning, match=f"{RECURRENT} failed its first-use check: the output is wrong"):
        linear.run(NAMED["qwen_decode"], None, torch.bfloat16, "npu")


@pytest.mark.parametrize("fault", [is_missing, lambda a: a.g.masked_fill_(a.g < -1, torch.nan)])
def test_the_chain_stands_in_for_a_kernel_that_is_missing_or_overflows(spoil, fault):
    spoil(CHUNK, fault)
    linear.run(NAMED["qwen_prefill"], "npu", torch.bfloat16, "npu")
    assert MACHINE.operators[-1] == "chunk_fwd_o"


@pytest.mark.parametrize("seed", range(24))
def test_right_kernels_pass(boot, seed):
    boot(("950", "910B")[seed % 2], checked=True)
    case = replace(random_case(seed), softcap=0.0, dropout=0.0)
    call, kwargs = prepare(case, torch.bfloat16, "npu", backward=case.differentiable and not case.attn_bias)
    fa.explain(call.fn, **kwargs)
    fa.explain((case := linear.random_case(seed)).function, **on_device(case, grad=seed % 4 == 0))
    assert bool(first_use._failures) == bool(MACHINE.calls) and not any(first_use._failures.values())


def test_a_form_is_checked_once_whatever_its_lengths():
    counts = []
    for keys in 40, 41, 700:
        MACHINE.forget()
        run(replace(WINDOWED, lengths=((1, keys),) * (1 + keys % 3)), "npu", torch.bfloat16, "npu", may_decline=False)
        counts.append(len(MACHINE.calls))
    assert counts == [3, 1, 1]


def test_the_callers_random_state_is_left_alone():
    call, kwargs = prepare(CASES["dropout"], torch.bfloat16, "npu", backward=True, lse=False)
    offset, states = MACHINE.offset, []
    for _ in "checked", "known":  # the call itself draws a seed
        torch.manual_seed(0)
        fa.explain(call.fn, **kwargs | {"return_attn_probs": False})
        states.append(torch.get_rng_state())
    assert MACHINE.calls and torch.equal(*states) and MACHINE.offset == offset


def test_a_first_call_inside_a_capture_leaves_the_check_to_the_next_one(monkeypatch, spoil):
    call, kwargs = prepare(Case(lengths=((3, 20),)), torch.bfloat16, "npu")
    spoil(FUSION, loses_keys)
    with monkeypatch.context() as inside:
        inside.setattr(MACHINE, "capturing", True)
        call.fn(**kwargs)
    assert (MACHINE.operators, MACHINE.host_reads) == ([FUSION], 0)
    with pytest.warns(RuntimeWarning, match="failed its first-use check"):
        call.fn(**kwargs)
