"""The form of attention that ONNX export and higher derivatives use."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import flash_attn_compat as fa
from flash_attn_compat import fa3
from flash_attn_compat.linear import chunk_gated_delta_rule
from tests.support.attention import CASES, MASK_CASES, random_case, run

EVERY_CASE = CASES | MASK_CASES | {str(seed): random_case(seed) for seed in range(60)}
OFFSETS = torch.tensor([0, 1, 1, 3])


def delta_rule(q, k, v, _):
    g, beta, state = -q[..., 0].exp(), k[..., 0].sigmoid(), v[:, :2].transpose(1, 2)
    return chunk_gated_delta_rule(q[:, :, :1], k, v, g[..., :1], beta, None, state, True, True)


FUNCTIONS = {
    "dense": lambda q, k, v, sinks: fa.flash_attn_func(q, k[:, :2], v[:, :2], causal=True, softcap=2.0),
    "lse": lambda q, k, v, sinks: fa3.flash_attn_func(q, k, v, s_aux=sinks, return_attn_probs=True),
    "varlen": lambda q, k, v, sinks: fa.flash_attn_varlen_func(q[0], k[0], v[0], OFFSETS, OFFSETS, 2, 2, 0.2),
    "bias": lambda q, k, v, bias: fa.flash_attn_func(q, k[:, :2], v[:, :2], attn_bias=bias),
    "delta rule": delta_rule,
}


def seeded(name):
    def function(*inputs):
        torch.manual_seed(1)  # for dropout
        return FUNCTIONS[name](*inputs)

    shapes = (1, 3, 2, 2), (1, 3, 1, 2), (1, 3, 1, 2), (2,)
    return function, tuple(torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)


@pytest.mark.parametrize("name", EVERY_CASE)
def test_conformance(name):
    with forward_ad.dual_level():  # under which a call that is pinned to vanilla takes this form
        run(EVERY_CASE[name], "vanilla", torch.float64, may_decline=False)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_second_derivatives(name):
    with fa.use_backend("vanilla"):
        assert torch.autograd.gradgradcheck(*seeded(name), fast_mode=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_jvp(name):
    function, inputs = seeded(name)
    tangents = tuple(map(torch.randn_like, inputs))
    with fa.use_backend("vanilla"), torch.no_grad():
        _, got = torch.func.jvp(function, inputs, tangents)
        ends = [function(*(x + step * dx for x, dx in zip(inputs, tangents, strict=True))) for step in (1e-6, -1e-6)]
    assert_close(got, torch.utils._pytree.tree_map(lambda a, b: (a - b) / 2e-6, *ends), rtol=1e-6, atol=1e-8)


def test_the_hessian_is_that_of_plain_attention():
    q, k, v = torch.randn(3, 1, 4, 1, 2, dtype=torch.float64)

    def ours(q):
        return fa.flash_attn_func(q, k, v, softmax_scale=1.0, backend="vanilla").square().sum()

    want = torch.func.hessian(lambda q: ((q[0, :, 0] @ k[0, :, 0].T).softmax(1) @ v[0, :, 0]).square().sum())(q)
    assert_close(torch.func.hessian(ours)(q), want)
    assert_close(torch.func.jacrev(torch.func.grad(ours))(q), want)


def test_offsets_are_checked_under_jvp():
    q = torch.randn(2, 1, 2)
    with pytest.raises(ValueError, match="offsets must not exceed"), fa.use_backend("vanilla"):
        torch.func.jvp(lambda q: fa.flash_attn_varlen_func(q, q, q, OFFSETS, OFFSETS, 2, 2), (q,), (q,))
