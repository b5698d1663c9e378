"""PyTorch's entry points, before and after `install(sdpa=True)`. test_sdpa.py runs this in a process of its own."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close

import flash_attn_compat
from flash_attn_compat._backends.cpu.attention import Launcher
from flash_attn_compat._integrations.pytorch import operators

flash_attn_compat.install(sdpa=True)


@contextmanager
def kernels(count):
    """Our CPU kernels run this often in the block, however small its calls."""
    launches = mock.patch.object(Launcher, "launch", autospec=True, side_effect=Launcher.launch)
    with launches as launch, mock.patch.object(operators, "_pays", lambda *tensors: True):
        yield
    assert launch.call_count == count


def stock():
    return mock.patch.object(operators, "_pays", lambda *tensors: False)


def assert_like_stock(function, inputs, count, tolerance=2e-5):
    def results():
        out = function(*inputs)
        dout = torch.linspace(-1, 1, out.numel()).view(out.shape).to(out.dtype)
        return out, *(torch.autograd.grad(out, inputs, dout) if out.requires_grad else ())

    with stock():
        expected = results()
    with kernels(count):
        got = results()
    assert_close(got, expected, atol=tolerance, rtol=tolerance)
    assert got[0].stride() == expected[0].stride()


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def qkv():
    return leaves((2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8))


MASK = torch.rand(2, 1, 5, 7, generator=torch.Generator().manual_seed(0)) < 0.6
MASK[0, 0, 1] = False
CALLS = {
    "plain": sdpa,
    "causal": lambda q, k, v: sdpa(q, k, v, is_causal=True, scale=0.2),
    "causal with more queries": lambda q, k, v: sdpa(k, q, v[:, :, :5], is_causal=True),
    "mask": lambda q, k, v: sdpa(q, k, v, MASK),
    "bias with a gradient": lambda q, k, v: sdpa(q, k, v, q[:1, :, :, :7]),
    "lower right": lambda q, k, v: sdpa(q, k, v, causal_lower_right(5, 7)),
    "gqa": lambda q, k, v: sdpa(q, k[:, :2], v[:, :2], enable_gqa=True),
    "three axes": lambda q, k, v: sdpa(q[0], k[0], v[0]),
    "three axes, tokens first": lambda q, k, v: sdpa(q[0].transpose(0, 1).contiguous().transpose(0, 1), k[0], v[0]),
    "three axes, channels first": lambda q, k, v: sdpa(q[0].mT.contiguous().mT, k[0], v[0]),
    "narrow values": lambda q, k, v: sdpa(q, k, v[..., :4]).add_(1),
    "tokens first": lambda q, k, v: sdpa(q.transpose(1, 2).contiguous().transpose(1, 2), k, v),
    "tokens before the batch": lambda q, k, v: sdpa(q.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3), k, v),
    "expanded": lambda q, k, v: sdpa(q[:1].expand_as(q), k, v),
}


@pytest.mark.parametrize("name", CALLS)
def test_sdpa(name):
    assert_like_stock(CALLS[name], qkv(), 2)
    with torch.inference_mode():
        assert_like_stock(CALLS[name], [x.detach() for x in qkv()], 1)


def test_autocast():
    assert_like_stock(torch.autocast("cpu")(CALLS["mask"]), qkv(), 2, tolerance=3e-2)


def test_a_second_derivative_where_pytorch_has_one():
    def penalty(q, k, v):
        return torch.autograd.grad(sdpa(q, k, v[..., :4]).square().sum(), q, create_graph=True)[0].contiguous()

    assert_like_stock(penalty, qkv(), 2)


@pytest.mark.parametrize("name", ["causal", "mask"])
def test_the_operators_that_compiled_code_calls(name):
    compiled = torch.compile(CALLS[name], fullgraph=True, backend="aot_eager")
    with stock():
        compiled(*qkv())
    assert_like_stock(compiled, qkv(), 2)


def test_dynamo_does_not_compile_the_hooks_after_a_graph_break():
    eager = torch.compiler.disable(CALLS["mask"], recursive=False)
    assert_like_stock(torch.compile(lambda *inputs: eager(*inputs) + 1, backend="eager"), qkv(), 2)


def test_they_give_the_strides_that_inductor_asserts():
    forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

    def strides(device):
        inputs = [x.detach().to(device) for x in qkv()]
        out, lse = forward(*inputs, 0.0, True)
        return [x.stride() for x in (out, lse, *backward(out, *inputs, out, lse, 0.0, True))]

    with kernels(2):
        assert strides("cpu") == strides("meta")


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_what_stays_with_pytorch():
    q, k, v = (x.detach() for x in qkv())
    nested = torch.nested.nested_tensor([q[0], k[0]])
    with kernels(0):
        sdpa(q.double(), k.double(), v.double())
        sdpa(q, k[:, :, :0], v[:, :, :0])
        sdpa(nested, nested, nested)
        assert not sdpa(q, k, v, dropout_p=1.0).any()
        torch.func.jvp(sdpa, (q[0], k[0], v[0, ..., :4]), (q[1], k[1], v[1, ..., :4]))
        with sdpa_kernel(SDPBackend.MATH):
            sdpa(q, k, v)
        for backend in "torch", "vanilla":
            x = q.clone().requires_grad_()
            flash_attn_compat.flash_attn_func(x, x, x, backend=backend).sum().backward()


@pytest.mark.parametrize(
    ("tokens", "dtype", "count"),
    [(4, torch.bfloat16, 0), (32, torch.bfloat16, 1), (32, torch.float32, 0), (128, torch.float32, 1)],
)
def test_small_calls_stay_too(tokens, dtype, count):
    q, pays = torch.ones(1, 2, tokens, 64, dtype=dtype), operators._pays
    with kernels(count), mock.patch.object(operators, "_pays", pays):
        sdpa(q, q, q)


def test_an_exported_program_has_none_of_our_operators():
    class Attention(nn.Module):
        def forward(self, q, k, v):
            return sdpa(q, k, v)

    with kernels(0):
        program = torch.export.export(Attention(), tuple(x.detach() for x in qkv()))
    assert "flash_attn_compat" not in program.graph_module.code


@pytest.mark.parametrize(
    "call",
    [
        lambda q, k, v: sdpa(q, k.half(), v),
        lambda q, k, v: sdpa(q, k[..., :4], v),
        lambda q, k, v: sdpa(q, k[:, :2], v[:, :2]),
        lambda q, k, v: sdpa(q, k[:, :3], v[:, :3], enable_gqa=True),
        lambda q, k, v: sdpa(q, k, v, MASK.double()),
        lambda q, k, v: sdpa(q, k, v, MASK.long()),
        lambda q, k, v: sdpa(q, k, v, MASK[..., :6]),
        lambda q, k, v: sdpa(q, k, v, MASK[None]),
        lambda q, k, v: sdpa(q[0], k[0], v[0], MASK[0], is_causal=True),
        lambda q, k, v: sdpa(q[0, 0], k[0, 0], v[0, 0], enable_gqa=True),
        lambda q, k, v: sdpa(q, k, v, dropout_p=1.5),
        lambda q, k, v: sdpa(q[0, 0, 0], k, v),
    ],
)
def test_pytorchs_own_errors(call):
    with stock(), pytest.raises((RuntimeError, IndexError)) as expected:
        call(*qkv())
    with kernels(0), pytest.raises(expected.type) as got:
        call(*qkv())
    assert str(got.value) == str(expected.value)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("masks", ["", "padding", "causal", "padding causal"])
def test_the_modules(masks, training):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 8, 0.0, batch_first=True), 2).train(training)
    padding = torch.arange(6) >= torch.tensor([[6], [4]]) if "padding" in masks else None
    causal = torch.ones(6, 6, dtype=torch.bool).triu(1) if "causal" in masks else None
    attention = encoder.layers[0].self_attn
    with torch.set_grad_enabled(training):
        assert_like_stock(lambda x: encoder(x, causal, padding), leaves((2, 6, 16)), 2 + 2 * training)
        assert_like_stock(lambda x: attention(x, x, x, padding, False, causal)[0], leaves((2, 6, 16)), 1 + training)
        assert_like_stock(lambda x: attention(x, x, x, padding, True, causal)[1], leaves((2, 6, 16)), 0)


def test_varlen():
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    inputs, offsets = leaves(*[(9, 2, 8)] * 3), torch.tensor([0, 4, 9], dtype=torch.int32)
    with kernels(2):
        got = varlen.varlen_attn(*inputs, offsets, offsets, 5, 5)
        got = got, *torch.autograd.grad(got.square().sum(), inputs)
    with stock():
        mask = torch.block_diag(torch.ones(4, 4), torch.ones(5, 5)).bool()
        expected = sdpa(*(x.transpose(0, 1) for x in inputs), mask).transpose(0, 1)
    assert_close(got, (expected, *torch.autograd.grad(expected.square().sum(), inputs)))


def test_varlen_leaves_the_other_rows_of_its_buffer():
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    if not hasattr(varlen, "varlen_attn_out"):
        pytest.skip("this release has no in-place form")
    (*inputs, out), offsets = torch.randn(4, 9, 2, 8), torch.tensor([2, 7], dtype=torch.int32)
    expected = out.clone()
    expected[2:7] = sdpa(*(x[2:7].transpose(0, 1) for x in inputs)).transpose(0, 1)
    varlen.varlen_attn_out(out, *inputs, offsets, offsets, 5, 5)
    assert_close(out, expected)


@pytest.mark.parametrize("fullgraph", [None, False, True])
def test_flex_attention_that_was_imported_before(fullgraph):
    blocks, attend = create_block_mask(lambda b, h, i, j: i >= j, None, None, 5, 7, "cpu", 4), flex_attention
    if fullgraph is not None:
        torch.compiler.reset()
        attend = torch.compile(flex_attention, fullgraph=fullgraph, backend="aot_eager")
    inputs = qkv()
    with kernels(2):
        got = attend(*inputs, block_mask=blocks)
        got = got, *torch.autograd.grad(got.square().sum(), inputs)
    expected = sdpa(*inputs, is_causal=True)
    assert_close(got, (expected, *torch.autograd.grad(expected.square().sum(), inputs)))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_score_mod_stays_with_pytorch():
    q = torch.randn(1, 2, 6, 16)
    with kernels(0):
        got = flex_attention(q, q, q, lambda score, b, h, i, j: score + j)
    assert_close(got, sdpa(q, q, q, torch.arange(6.0)[None]))
