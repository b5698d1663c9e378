import json

import pytest
import torch

from flash_attn_compat._backends import cpu
from flash_attn_compat._backends.vanilla import attention as vanilla
from flash_attn_compat._core.attention.features import FEATURES
from flash_attn_compat._core.attention.op import ATTENTION
from flash_attn_compat._core.delta_rule import backend as linear
from flash_attn_compat._core.delta_rule.op import DELTA_RULE
from flash_attn_compat._tools.diagnostics import attention_trials, delta_rule_trials

VANILLA = ("check", "--device", "cpu", "--backend", "vanilla", "--dtype", "float32")


def statuses(run):
    return {(r["family"], r["feature"]): r["status"] for r in json.loads(run.out)["results"]}


def test_every_feature_is_tried_and_passes(command):
    run = command(*VANILLA, "--json")
    assert run.code == 0 and json.loads(run.out)["passed"] and "check:" in run.err
    assert set(statuses(run).values()) == {"ok"}
    assert statuses(run).keys() >= {("attention", name) for name in FEATURES}
    assert statuses(run).keys() >= {("gated delta rule", name) for name in linear.FEATURES}


@pytest.mark.parametrize(("trials", "features"), [(attention_trials, FEATURES), (delta_rule_trials, linear.FEATURES)])
def test_each_trial_uses_its_feature(trials, features):
    for name, feature in features.items():
        assert feature.used_by(trials.build(frozenset({name}), torch.float16)), name


def test_the_table_has_each_backend_and_instruction_set(command):
    run = command("check", "--device", "cpu", "--feature", "softcap", "--dtype", "bfloat16", "float16")
    header, row = run.out[run.out.index("attention on cpu") :].splitlines()[:2]
    builds = [f"cpu/{name}" for name in cpu.instruction_sets()]
    assert run.code == 0 and header.split()[3:] == [*builds, "torch", "vanilla"]
    assert row.split() == ["softcap", *["ok"] * len(builds), "-", "ok"]


@pytest.mark.parametrize(
    ("feature", "field"),
    [
        ("causal", "window_right"),
        ("window", "window_left"),
        ("attention_chunk", "attention_chunk"),
        ("softcap", "softcap"),
        ("alibi", "alibi_slopes"),
        ("sinks", "s_aux"),
        ("dropout", "seed"),
        ("seqused_q", "seqused_q"),
        ("leftpad", "cache_leftpad"),
        ("batch_idx", "cache_batch_idx"),
        ("qv", "qv"),
        ("descale", "qk_descale"),
        ("block_indices", "block_indices"),
        ("block_mask", "block_mask"),
    ],
)
def test_a_dropped_argument_is_caught_in_the_loosest_dtype(command, break_vanilla, feature, field):
    break_vanilla(before=lambda request: request._replace(**{field: ATTENTION.fields[field].default}))
    run = command(*VANILLA[:-1], "bfloat16", "--feature", feature)
    assert run.code == 1 and f"FAIL attention, vanilla on cpu, {feature}, bfloat16: " in run.out
    assert "is off by" in run.out


def test_a_fault_in_the_reference_module_itself_is_caught(command, monkeypatch):
    visible_keys = vanilla.visible_keys
    monkeypatch.setattr(vanilla, "visible_keys", lambda request, d, n: visible_keys(request, d - 1, n))
    assert command(*VANILLA, "--feature", "causal").code == 1


def test_a_wrong_lse_is_caught(command, break_vanilla):
    break_vanilla(after=lambda result: result.lse.add_(0.01))
    run = command(*VANILLA, "--feature", "leftpad")
    assert run.code == 1 and "lse of" in run.out


def test_a_wrong_gradient_is_caught(command, monkeypatch):
    def backward(*arguments):
        gradients = vanilla.backward(*arguments)
        return gradients._replace(dk=gradients.dk * 1.01)

    monkeypatch.setattr(ATTENTION.reference, "backward", backward)
    run = command(*VANILLA, "--feature", "sinks")
    assert run.code == 1 and "dk of" in run.out


def test_a_broken_delta_rule_is_caught(command, monkeypatch):
    backend = DELTA_RULE.reference
    forward = backend.forward
    monkeypatch.setattr(backend, "forward", lambda request: forward(request._replace(g=request.g * 0.99)))
    run = command(*VANILLA, "--feature", "l2norm", "--json")
    assert run.code == 1 and statuses(run) == {("gated delta rule", "l2norm"): "mismatch"}


def test_nan_and_exceptions_are_reported_in_strict_json(command, break_vanilla):
    def crash(request):
        if request.scores.softcap:
            raise RuntimeError("illegal address")
        return request

    break_vanilla(before=crash, after=lambda result: result.out[0, 0, 0].fill_(torch.nan))
    run = command(*VANILLA, "--feature", "softcap", "leftpad", "--json")
    report = json.loads(run.out, parse_constant=pytest.fail)
    assert run.code == 1 and not report["passed"] and report["counts"] == {"error": 1, "mismatch": 1}
    assert report["results"][0]["detail"] == "RuntimeError: illegal address"


@pytest.mark.parametrize("backend", ["torch", "flash_attn"])
def test_checking_nothing_is_not_a_pass(command, backend):
    run = command("check", "--device", "cpu", "--backend", backend, "--feature", "softcap")
    assert run.code == 2 and f"nothing ran on {backend}" in run.err


@pytest.mark.parametrize("trials", [attention_trials, delta_rule_trials])
def test_five_percent_is_more_than_any_trial_allows(trials, monkeypatch):
    """For every output and gradient of every trial, in the loosest dtype."""

    def too_large(call, got, want, tolerance):
        return compare(call, {name: x * 1.05 for name, x in got.items()}, want, tolerance)

    compare = trials.compare
    monkeypatch.setattr(trials, "compare", too_large)
    for feature in trials.NAMES:
        for name, error, allowed in trials.measure(feature, "vanilla", torch.bfloat16, torch.device("cpu")):
            assert error > allowed or name.startswith("the share dropped"), name
