import inspect
import sys
from functools import wraps

import fla.ops.gated_delta_rule as package
import pytest
import torch
from triton.runtime.autotuner import Autotuner

from flash_attn_compat import explain, linear
from flash_attn_compat._backends.fla.delta_rule import Fla
from flash_attn_compat._core.delta_rule.op import DELTA_RULE
from tests.support.delta_rule import Case, prepare, run
from tests.support.delta_rule.cases import INPUTS, assert_close

SMALL = {"batch": 1, "heads_k": 1, "heads": 2, "head_dim": 32, "head_dim_v": 16}


class LoopIndex(int):
    """Compiled, a kernel's loop index is a tensor that it can cast. The interpreter leaves it an int."""

    def to(self, dtype):
        return self


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(Fla, "devices", ("cpu",))
    monkeypatch.setattr(Autotuner, "prune_configs", lambda self, arguments: self.configs[:1])
    monkeypatch.setattr(Autotuner, "_bench", lambda *args, **kwargs: [1, 1, 1])
    for name, module in list(sys.modules.items()):
        if name.startswith(("fla.ops.common", "fla.ops.gated_delta_rule")):
            monkeypatch.setitem(vars(module), "range", lambda *bounds: map(LoopIndex, range(*bounds)))
    # What the kernels leave unwritten becomes NaN.
    torch.use_deterministic_algorithms(True)
    DELTA_RULE.forget_plans()
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", linear.__all__)
def test_our_signature_is_theirs_plus_backend(name):
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(getattr(module, name)).parameters.values()]
        for module in (linear, package)
    )
    assert [parameter for parameter in ours if parameter[0] != "backend"] == theirs


@pytest.mark.parametrize(
    ("case", "grad"),
    [
        (Case("prefill", scale=0.3, initial_state=True, strided=True, **SMALL), True),
        (Case("varlen", lengths=(5, 0, 9), padding=3, initial_state=True, l2norm=True, seed=1, **SMALL), True),
        (Case("decode", seqlen=1, recurrent=True, initial_state=True, l2norm=True, **SMALL), False),
        (Case("decode_varlen", lengths=(2, 0, 1), padding=2, recurrent=True, scale=0.3, **SMALL), False),
        (Case("recurrent_training", seqlen=3, recurrent=True, final_state=False, **SMALL), True),
    ],
    ids=str,
)
def test_values(case, grad):
    assert explain(case.function, **prepare(case)).backend == "fla"
    run(case, "fla", grad=grad)


@pytest.mark.parametrize("name", linear.__all__)
def test_the_options_that_we_apply_ourselves_mean_the_same(name):
    call = prepare(Case("options", seqlen=5, initial_state=True, **SMALL))
    call |= {"A_log": torch.randn(2), "dt_bias": torch.randn(2), "initial_state": call["initial_state"].mT}
    flags = "use_gate_in_kernel use_beta_sigmoid_in_kernel allow_neg_eigval state_v_first output_final_state"
    call |= dict.fromkeys(flags.split(), True)
    torch.testing.assert_close(getattr(linear, name)(**call, backend="vanilla"), getattr(package, name)(**call))


def test_a_refilled_cu_seqlens_is_read_again():
    call = prepare(Case("refilled", lengths=(70, 2), **SMALL))
    linear.chunk_gated_delta_rule(**call, backend="fla")
    call["cu_seqlens"][1] = 2
    ours, expected = (linear.chunk_gated_delta_rule(**call, backend=name)[0] for name in ("fla", "vanilla"))
    assert_close("out", ours, expected, 2e-5)


@pytest.mark.parametrize("state", [False, True])
def test_gradients_through_the_operator(state):
    """As in a compiled model, where the package's own graph is hidden."""
    call = prepare(Case("traced", lengths=(5,), padding=2, initial_state=state, **SMALL))
    inputs = {name: call.pop(name) for name in INPUTS if name in call}

    def loss(inputs, backend):
        results = linear.chunk_gated_delta_rule(**inputs, **call, output_final_state=state, backend=backend)
        return sum(x.square().sum() for x in results[: 1 + state])

    torch.testing.assert_close(torch.func.grad(loss)(inputs, "fla"), torch.func.grad(loss)(inputs, "vanilla"))


def test_odd_head_sizes_are_declined_for_training_in_half_precision():
    call = prepare(Case("odd", seqlen=1, head_dim_v=7), torch.float16)
    assert explain(linear.chunk_gated_delta_rule, **call).backend == "fla"
    call["v"].requires_grad_()
    assert "even head sizes" in explain(linear.chunk_gated_delta_rule, **call).declined["fla"][0]


def test_a_head_size_beyond_its_chunked_kernel_is_declined():
    call = prepare(Case("wide", seqlen=1, head_dim=272))
    assert "at most 256" in explain(linear.chunk_gated_delta_rule, **call).declined["fla"][0]
    assert explain(linear.fused_recurrent_gated_delta_rule, **call).backend == "fla"


@pytest.fixture
def chunked_calls(monkeypatch):
    """The arguments of each call of the package's chunked function."""
    calls, real = [], package.chunk_gated_delta_rule

    @wraps(real)
    def spy(**arguments):
        calls.append(arguments)
        return real(**arguments)

    monkeypatch.setattr(package, "chunk_gated_delta_rule", spy)
    return calls


@pytest.mark.parametrize("grad", [False, True])
def test_what_spares_it_a_host_read_reaches_it(grad, chunked_calls):
    call = prepare(Case("hints", lengths=(5, 2), **SMALL))
    call["v"].requires_grad_(grad)
    hints = {"cu_seqlens_cpu": call["cu_seqlens"].clone(), "use_graph": True}
    ours, expected = (linear.chunk_gated_delta_rule(**call, **hints, backend=name)[0] for name in ("fla", "vanilla"))
    assert_close("out", ours, expected, 2e-5)
    (given,) = chunked_calls
    assert given["cu_seqlens"] is call["cu_seqlens"] and given["cu_seqlens_cpu"] is hints["cu_seqlens_cpu"]
    assert given["use_graph"] is not grad


def test_an_older_release_gets_a_key_head_for_each_value_head(chunked_calls, monkeypatch):
    monkeypatch.setattr("fla.__version__", "0.4.2")
    run(Case("older", lengths=(5, 2), **SMALL), "fla", grad=False)
    assert chunked_calls and all(x["q"].shape[2] == x["k"].shape[2] == x["v"].shape[2] for x in chunked_calls)
    monkeypatch.setattr("fla.__version__", "0.2.0")
    assert "too old" in Fla().unavailable()


def test_the_backward_pass_is_declined_where_the_package_would_raise(monkeypatch):
    monkeypatch.setattr("fla.utils.IS_NVIDIA_HOPPER", True)
    monkeypatch.setattr("fla.utils.TRITON_ABOVE_3_7_1", False)
    call = prepare(Case("hopper", seqlen=1))
    assert explain(linear.chunk_gated_delta_rule, **call).backend == "fla"
    call["v"].requires_grad_()
    assert "wrong on Hopper" in explain(linear.chunk_gated_delta_rule, **call).declined["fla"][0]
    monkeypatch.setattr("flash_attn_compat._backends.fla.delta_rule.find_spec", lambda name: name == "tilelang")
    for has_nvcc in False, True:
        monkeypatch.setattr("fla.utils.has_usable_nvcc", lambda found=has_nvcc: found)
        assert (explain(linear.chunk_gated_delta_rule, **call).backend == "fla") == has_nvcc
