import math
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from flash_attn_compat.ops import activations, fused_dense
from flash_attn_compat.ops.triton.mlp import FusedDenseSqreluDense
from tests.support.formulas import assert_same, leaves

FORMULAS = {
    "gelu_approx": lambda x: x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: x * (x > 0),
    "sqrelu": lambda x: x**2 * (x > 0),
}


def test_activations_and_their_written_gradients():
    x, y, g, bias = leaves((3, 4), (3, 4), (3, 4), 4)
    for actual, expected, inputs, gradients in [
        (activations.swiglu(x, y), x / (1 + (-x).exp()) * y, (x, y), activations.swiglu_bwd(x, y, g)),
        (activations.gelu_fwd(x), FORMULAS["gelu_approx"](x), (x,), (activations.gelu_bwd(g, x),)),
        (activations.sqrelu_fwd(x), FORMULAS["sqrelu"](x), (x,), (activations.sqrelu_bwd(g, x),)),
        (x.relu(), FORMULAS["relu"](x), (x,), (activations.relu_bwd(g, x),)),
        (
            activations.bias_gelu(x, bias),
            FORMULAS["gelu_approx"](x + bias),
            (x, bias),
            activations.bias_gelu_back(g, x, bias),
        ),
    ]:
        assert_same(actual, expected, inputs)
        assert_close(gradients, torch.autograd.grad(expected, inputs, g))


def test_fp16_gradients_do_not_overflow_on_the_way():
    x, y, g = (torch.tensor([value]).half().requires_grad_() for value in (-8, 400, 400))
    expected = torch.autograd.grad(x.double() * x.double().sigmoid() * y, (x, y), g)
    assert_close(torch.autograd.grad(activations.swiglu(x, y), (x, y), g), expected)
    assert_close(activations.swiglu_bwd(x, y, g), expected)
    assert activations.sqrelu_bwd(torch.tensor(0.25).half(), torch.tensor(40000.0).half()) == 20000


@pytest.mark.parametrize("activation", FORMULAS)
def test_mlp(activation):
    mlp = fused_dense.FusedMLP(4, out_features=3, activation=activation, return_residual=True, dtype=torch.float64)
    (x,), (w1, b1, w2, b2) = leaves((2, 5, 4)), mlp.parameters()
    expected = FORMULAS[activation](x @ w1.T + b1) @ w2.T + b2
    assert_same(mlp(x), (expected, x), [x, w1, b1, w2, b2])
    assert_close(fused_dense.FusedMLPFunc.apply(x, w1, b1, w2, b2, activation), expected)
    if activation == "sqrelu":
        other = FusedDenseSqreluDense(4, out_features=3, dtype=torch.float64)
        other.load_state_dict(mlp.state_dict())
        assert_close(other(x), expected)


def test_dense():
    dense, (x,) = fused_dense.FusedDense(4, 3, return_residual=True, dtype=torch.float64), leaves((2, 4))
    assert_same(dense(x), (x @ dense.weight.T + dense.bias, x), [x, *dense.parameters()])


def test_bad_input_is_named():
    x = torch.ones(2, 4)
    with pytest.raises(ValueError, match="weight2 has shape"):
        fused_dense.fused_mlp_func(x, torch.ones(8, 4), torch.ones(4, 7))
    with pytest.raises(ValueError, match="activation is 'swish'"):
        fused_dense.FusedMLP(4, activation="swish")
    with pytest.raises(NotImplementedError, match="process_group has 2 ranks"):
        fused_dense.FusedDense(4, 3)(x, SimpleNamespace(size=lambda: 2))


def test_what_is_left_out_raises_only_when_it_is_called():
    class Mine(fused_dense.ColumnParallelLinear):
        pass

    assert not isinstance(fused_dense.FusedDense(4, 3), fused_dense.ColumnParallelLinear)
    with pytest.raises(NotImplementedError, match="ColumnParallelLinear: tensor parallelism"):
        Mine(4, 3, None)
