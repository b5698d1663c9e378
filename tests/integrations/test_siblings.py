"""`install(packages=[...])`. tests/vendors/projects compares the mask classes with the real xformers'."""

import sys
from importlib import import_module, metadata, util

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from flash_attn_compat import install
from flash_attn_compat._integrations.siblings import PACKAGES
from tests.support.programs import write
from tests.support.xformers_masks import KEYS, MASKS, QUERIES


@pytest.fixture
def served(sandbox):
    if any(map(util.find_spec, PACKAGES)):
        pytest.skip("this assumes that the packages are missing")

    def load(name):
        install(packages=[name])
        return import_module(name)

    yield load
    for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES]:
        del sys.modules[name]


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def expected(q, k, v, mask=None, **options):
    """For (..., tokens, heads, head_dim)."""
    q, k, v = (x.transpose(-2, -3) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options).transpose(-2, -3)


def assert_same(got, wanted, inputs):
    dout = torch.randn_like(wanted)
    assert_close(*((y, *torch.autograd.grad(y, inputs, dout)) for y in (got, wanted)), atol=3e-5, rtol=3e-5)


@pytest.mark.parametrize("name", MASKS)
def test_xformers_masks(served, name):
    ops = served("xformers").ops
    mask, inputs = MASKS[name](ops.fmha.attn_bias), leaves((1, QUERIES, 2, 8), *[(1, KEYS, 2, 8)] * 2)
    got = ops.memory_efficient_attention(*inputs, mask.to("cpu"), scale=0.3, op=ops.MemoryEfficientAttentionCutlassOp)
    assert_same(got, expected(*inputs, mask.materialize((1, 2, QUERIES, KEYS)), scale=0.3), inputs)


def test_xformers_with_three_and_five_axes(served):
    attend = served("xformers").ops.memory_efficient_attention
    *qkv, bias = inputs = leaves((2, 5, 8), (2, 7, 8), (2, 7, 4), (2, 5, 7))
    assert_same(attend(*inputs), F.scaled_dot_product_attention(*qkv, bias), inputs)
    q, k, v, bias = inputs = leaves((2, 5, 2, 3, 8), (2, 7, 2, 8), (2, 7, 2, 8), (2, 2, 3, 5, 7))
    got = attend(q, *(x[:, :, :, None].expand(-1, -1, -1, 3, -1) for x in (k, v)), bias)
    assert_same(got.flatten(2, 3), expected(q.flatten(2, 3), k, v, bias.flatten(1, 2)), inputs)


def test_xformers_packs_and_splits_lists(served):
    ops, tensors = served("xformers").ops, leaves((2, 3, 2, 8), (1, 5, 2, 8))
    mask, x = ops.fmha.BlockDiagonalMask.from_tensor_list(tensors)
    assert_close(mask.split(ops.memory_efficient_attention(x, x, x, mask)), [expected(y, y, y) for y in tensors])
    with pytest.raises(ValueError, match=r"^key has shape"):
        ops.memory_efficient_attention(x, x[:, 1:], x[:, 1:], mask)


def test_only_what_is_asked_for_is_there_and_what_is_left_out_says_so(served):
    ops = served("xformers").ops
    assert metadata.version("xformers") == sys.modules["xformers"].__version__
    assert not util.find_spec("sageattention")
    assert not util.find_spec("xformers.components")
    with pytest.raises(NotImplementedError, match="xformers's rope_padded"):
        ops.rope_padded()
    with pytest.raises(ModuleNotFoundError, match="serves only the attention of xformers"):
        import_module("xformers.components")


def test_sageattention(served):
    sage, inputs = served("sageattention"), leaves((2, 5, 4, 8), (2, 7, 2, 8), (2, 7, 2, 8))
    assert_same(sage.sageattn(*inputs, "NHD", True, 0.3), expected(*inputs, is_causal=True, scale=0.3), inputs)
    q, k, v = (x.transpose(1, 2) for x in inputs)
    mask = torch.rand(5, 7) < 0.9
    assert_close(sage.sageattn(q, k, v, attn_mask=mask).transpose(1, 2), expected(*inputs, mask))
    lse = sage.sageattn_qk_int8_pv_fp8_cuda(q, k, v, sm_scale=1.0, pv_accum_dtype="fp32+fp32", return_lse=True)[1]
    assert_close(lse, (q @ k.repeat_interleave(2, 1).mT).logsumexp(-1))
    offsets = torch.tensor([[0, 5, 10], [0, 7, 14]], dtype=torch.int32)
    got = sage.sageattn_varlen(*(x.flatten(0, 1) for x in inputs), *offsets, 5, 7, is_causal=True)
    assert_same(got, expected(*inputs, is_causal=True).flatten(0, 1), inputs)


@pytest.mark.parametrize("exact", [False, True])
def test_block_sparse_attn(served, exact):
    attend, lengths = served("block_sparse_attn").block_sparse_attn_func, (400, 150)
    inputs, offsets = leaves((550, 4, 8), (550, 2, 8), (550, 2, 8)), torch.tensor([0, 400, 550], dtype=torch.int32)
    kinds, blocks = torch.tensor([-1, 1, 0, -1], dtype=torch.int32), torch.rand(2, 1, 4, 4) < 0.6
    counts = torch.tensor([5, 30, 0, 0, 0, 0, 0, 200] if exact else [1, 1, 0, 0, 0, 0, 0, 2], dtype=torch.int32)
    got = attend(*inputs, offsets, offsets, kinds, counts, blocks, 400, 400, 0.0, is_causal=True, exact_streaming=exact)
    wanted = []
    for sequence, *qkv in zip(blocks, *(x.split(lengths) for x in inputs), strict=True):
        token = torch.arange(len(qkv[0]))
        unit, block = token if exact else token // 128, token // 128
        first, last = ((unit < sink) | (unit > unit[:, None] - local) for sink, local in (counts[:2], counts[6:]))
        visible = torch.stack([first, sequence[0, block[:, None], block], torch.ones_like(first), last])
        wanted.append(expected(*qkv, visible.tril()))
    assert_same(got, torch.cat(wanted), inputs)


REAL = """
    def sageattn(q, k, v):
        assert q.dtype.itemsize == 2
        return "real"
"""


@pytest.mark.parametrize("imported_before", [False, True])
def test_a_real_package_serves_what_it_can(served, tmp_path, monkeypatch, imported_before):
    write(tmp_path, "sageattention/__init__.py", REAL)
    monkeypatch.syspath_prepend(tmp_path)
    if imported_before:
        import_module("sageattention")
    sage, q = served("sageattention"), torch.randn(1, 2, 5, 8)
    assert_close(sage.sageattn(q, q, q), F.scaled_dot_product_attention(q, q, q))
    assert sage.sageattn(*[q.half()] * 3) == "real"


def test_a_real_package_that_cannot_load_is_replaced(served, tmp_path, monkeypatch):
    write(tmp_path, "block_sparse_attn/__init__.py", "import block_sparse_attn_cuda")
    monkeypatch.syspath_prepend(tmp_path)
    assert served("block_sparse_attn").block_sparse_attn_func.__module__.startswith("flash_attn_compat")
