import pytest
import torch
import torch.nn.functional as F

from flash_attn_compat import explain, use_backend
from flash_attn_compat._core.delta_rule.request import Request
from flash_attn_compat.linear import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from tests.support.delta_rule import Case, prepare
from tests.support.delta_rule.cases import INPUTS

both = pytest.mark.parametrize("function", [chunk_gated_delta_rule, fused_recurrent_gated_delta_rule])
SMALL = Case("small", batch=1, seqlen=6, heads=4, head_dim=8, head_dim_v=5, initial_state=True)


def arguments(**changes):
    return prepare(SMALL) | {"output_final_state": True} | changes


BAD = [
    ({"q": [1.0]}, TypeError, "q is of type list"),
    ({"beta": 0.5}, TypeError, "beta is of type float"),
    ({"q": torch.zeros(6, 2, 8)}, ValueError, r"q has shape \(6, 2, 8\)"),
    ({"k": torch.zeros(1, 6, 2, 9)}, ValueError, r"k has shape \(1, 6, 2, 9\).*head_dim = 8"),
    ({"v": torch.zeros(1, 7, 4, 5)}, ValueError, "v has shape.*seqlen = 6"),
    ({"v": torch.zeros(1, 6, 3, 5)}, ValueError, "2 heads; that must divide the 3 heads of v"),
    ({"v": torch.zeros(1, 6, 4, 0)}, ValueError, "head_dim of v is 0"),
    ({"v": torch.zeros(1, 6, 4, 5).half()}, TypeError, "v has dtype torch.float16"),
    ({"g": torch.zeros(1, 6, 2)}, ValueError, "g has shape.*heads = 4"),
    ({"g": torch.zeros(1, 6, 4).long()}, TypeError, "g has dtype torch.int64"),
    ({"g": torch.zeros(1, 6, 4, device="meta")}, ValueError, "g is on meta"),
    ({"beta": torch.zeros(1, 6, 4, 5)}, ValueError, "beta has shape"),
    ({"initial_state": torch.zeros(1, 4, 5, 8)}, ValueError, "initial_state has shape.*head_dim = 8, head_dim_v = 5"),
    ({"state_v_first": True}, ValueError, r"initial_state has shape \(1, 4, 8, 5\).*head_dim_v = 5, head_dim = 8"),
    ({"cu_seqlens": torch.tensor([0, 2, 6])}, ValueError, "initial_state has shape.*sequences = 2"),
    ({"cu_seqlens": torch.tensor([0, 7])}, ValueError, "must not exceed the 6 tokens"),
    ({"cu_seqlens": torch.tensor([1, 6])}, ValueError, "must start at 0"),
    ({"cu_seqlens": torch.tensor([0, 4, 2]), "initial_state": None}, ValueError, "must not decrease"),
    ({"cu_seqlens": torch.tensor([0.0, 6])}, TypeError, "cu_seqlens has dtype"),
    ({"cu_seqlens": torch.tensor([[0, 6]])}, ValueError, "cu_seqlens has shape"),
    ({**prepare(Case("two")), "cu_seqlens": torch.tensor([0, 70])}, ValueError, "batch of 2; with cu_seqlens"),
    ({"scale": float("nan")}, ValueError, "scale is nan"),
    ({"scale": "1"}, TypeError, "scale is '1'"),
    ({"allow_neg_eigval": True}, ValueError, "needs use_beta_sigmoid_in_kernel"),
    ({"use_gate_in_kernel": True}, ValueError, "A_log is None"),
    ({"use_gate_in_kernel": True, "A_log": torch.zeros(3)}, ValueError, "A_log has shape"),
    ({"dt_bias": torch.zeros(4)}, ValueError, "need use_gate_in_kernel"),
    ({"inital_state": None}, TypeError, "unexpected keyword argument 'inital_state'"),
    ({"backend": "torch"}, NotImplementedError, "torch: it does not implement this function"),
    ({"backend": "fla"}, NotImplementedError, "fla: it runs on cuda"),
]


@both
@pytest.mark.parametrize("backend", ["cpu", "vanilla"])
@pytest.mark.parametrize(("changes", "error", "message"), BAD, ids=[message for *_, message in BAD])
def test_bad_input(function, backend, changes, error, message):
    with use_backend(backend), pytest.raises(error, match=message):
        function(**arguments(**changes))


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        (chunk_gated_delta_rule, "cp_context", object()),
        (chunk_gated_delta_rule, "return_intermediate_states", True),
        (chunk_gated_delta_rule, "head_first", True),
        (chunk_gated_delta_rule, "cu_seqlens_cpu", torch.tensor([0, 6])),
        (fused_recurrent_gated_delta_rule, "gk", torch.zeros(1, 6, 4, 8)),
        (fused_recurrent_gated_delta_rule, "gv", torch.zeros(1, 6, 4, 5)),
    ],
)
def test_an_argument_that_changes_the_result_is_never_dropped(function, name, value):
    with pytest.raises((NotImplementedError, ValueError), match=name):
        function(**arguments(**{name: value}))


@both
def test_activations_in_the_kernel(function):
    raw, bias, a_log = torch.randn(1, 6, 4), torch.randn(4), torch.randn(4)
    expected = function(**arguments(g=-a_log.exp() * F.softplus(raw + bias), beta=2 * raw.sigmoid()))
    flags = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True}
    torch.testing.assert_close(function(**arguments(g=raw, beta=raw, A_log=a_log, dt_bias=bias, **flags)), expected)


@both
@pytest.mark.parametrize("name", ["state_v_first", "transpose_state_layout"])
def test_state_with_values_first(function, name):
    call = arguments()
    out, state = function(**call)
    actual = function(**call | {"initial_state": call["initial_state"].mT.contiguous(), name: True})
    torch.testing.assert_close(actual, (out, state.mT))
    assert actual[1].is_contiguous()


def test_g_and_beta_default_to_no_decay_and_a_full_update():
    expected = chunk_gated_delta_rule(**arguments(g=torch.zeros(1, 6, 4), beta=torch.ones(1, 6, 4)))
    torch.testing.assert_close(fused_recurrent_gated_delta_rule(**arguments(g=None, beta=None)), expected)


def test_routes():
    route = explain(chunk_gated_delta_rule, **arguments())
    assert route.backend == "cpu" and set(route.declined) == {"fla", "npu", "vanilla"}
    assert explain(chunk_gated_delta_rule, **prepare(SMALL, torch.float64)).backend == "vanilla"
    with use_backend("vanilla"):
        assert explain(fused_recurrent_gated_delta_rule, **arguments()).backend == "vanilla"


@pytest.mark.parametrize("backend", ["cpu", "vanilla"])
def test_autocast_rounds_the_inputs_and_nothing_else(backend):
    call = arguments(backend=backend)
    expected = chunk_gated_delta_rule(**call | {name: call[name].bfloat16() for name in "qkv"})
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(chunk_gated_delta_rule(**call), expected, rtol=0, atol=0)


def test_meta_tensors_get_shapes():
    out, state = chunk_gated_delta_rule(**{n: x.to("meta") if n in INPUTS else x for n, x in arguments().items()})
    assert (out.shape, state.shape) == ((1, 6, 4, 5), (1, 4, 8, 5))


@pytest.mark.parametrize("with_state", [False, True])
def test_the_operator_keeps_pytorchs_contracts(with_state):
    inputs = [arguments()[name].requires_grad_() for name in INPUTS[: 5 + with_state]]
    request = Request(*inputs, output_final_state=with_state, needs_grad=True)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    assert set(torch.library.opcheck(torch.ops.flash_attn_compat.delta_rule, request, test_utils=checks)) == set(checks)


def test_compiled_and_transformed_gradients_equal_eager_ones():
    def loss(*inputs):
        out, state = chunk_gated_delta_rule(*inputs[:5], initial_state=inputs[5], output_final_state=True)
        return out.square().sum() + state.square().sum()

    inputs = [arguments()[name].requires_grad_() for name in INPUTS]
    expected = torch.autograd.grad(loss(*inputs), inputs)
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(torch.autograd.grad(compiled(*inputs), inputs), expected)
    torch.testing.assert_close(torch.func.grad(loss, argnums=tuple(range(6)))(*inputs), expected)


def test_training_saves_only_the_inputs():
    call, saved = arguments(), []
    call["q"].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()), lambda x: x):
        chunk_gated_delta_rule(**call)
    assert saved == [call[name].data_ptr() for name in INPUTS]
