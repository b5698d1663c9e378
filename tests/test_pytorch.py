"""PyTorch's signatures, against its own unfused attention in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask
from torch.testing import assert_close

from flash_attn_compat import explain, flex_attention, scaled_dot_product_attention
from flash_attn_compat.pytorch._block_masks import as_masks


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def unfused(*arguments, **options):
    exact = [x.double() if type(x) is torch.Tensor and x.is_floating_point() else x for x in arguments]
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*exact, **options).float()


def assert_same(got, expected, inputs):
    dout = torch.randn_like(expected)
    assert_close(*((y, *torch.autograd.grad(y, inputs, dout)) for y in (got, expected)), atol=2e-5, rtol=2e-5)


SHAPES = {  # of the query, the key, the value and the mask
    "plain": ((2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8), (2, 1, 5, 7)),
    "more queries": ((2, 4, 7, 8), (2, 4, 5, 8), (2, 4, 5, 6), (7, 5)),
    "two axes": ((5, 8), (7, 8), (7, 8), (5, 7)),
    "three axes": ((3, 5, 8), (3, 5, 8), (3, 5, 8), (3, 1, 5)),
    "triangle": ((2, 3, 4, 5, 8), (2, 3, 4, 7, 8), (2, 3, 4, 7, 8), (2, 1, 4, 5, 7)),
    "shared bias": ((1, 3, 4, 5, 8), (1, 3, 4, 7, 8), (1, 3, 4, 7, 8), (1, 1, 4, 5, 7)),
    "broadcast": ((2, 1, 1, 5, 8), (3, 4, 7, 8), (1, 7, 8), (3, 1, 1, 7)),
    "one key head": ((2, 4, 5, 8), (1, 1, 7, 8), (1, 1, 7, 8), (4, 5, 1)),
    "gqa": ((2, 6, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8), (1, 6, 5, 7)),
    "gqa of two sizes": ((2, 6, 5, 8), (2, 2, 7, 8), (2, 3, 7, 8), (7,)),
}


@pytest.mark.parametrize("kind", ["none", "causal", "bool", "bias"])
@pytest.mark.parametrize("name", SHAPES)
def test_sdpa(name, kind):
    *qkv, bias = inputs = leaves(*SHAPES[name])
    mask = {"bool": bias > -0.5, "bias": bias}.get(kind)
    options = {"is_causal": kind == "causal", "scale": 0.3, "enable_gqa": "gqa" in name}
    got = scaled_dot_product_attention(*qkv, mask, **options)
    assert got.is_contiguous()
    assert_same(got, unfused(*qkv, mask, **options), inputs if kind == "bias" else qkv)


@pytest.mark.parametrize("corner", [causal_upper_left, causal_lower_right])
def test_causal_bias(corner):
    qkv = leaves(*SHAPES["plain"][:3])
    assert_same(scaled_dot_product_attention(*qkv, corner(5, 7)), unfused(*qkv, corner(5, 7)), qkv)


def test_a_row_at_the_least_float_is_an_average_and_a_hidden_row_is_zero():
    q, k, v = leaves(*SHAPES["plain"][:3])
    bias = torch.zeros(5, 7)
    bias[0], bias[1] = torch.finfo(torch.float32).min, -torch.inf
    out = scaled_dot_product_attention(q, k, v, bias)
    assert_close(out[:, :, 0], v.mean(2))
    assert not out[:, :, 1].any()
    assert all(x.isfinite().all() for x in torch.autograd.grad(out.sum(), (q, k, v)))


def test_dropout_scales_what_it_keeps():
    q, v = torch.zeros(1, 2, 64, 8), torch.eye(64).expand(1, 2, 64, 64)
    weights = scaled_dot_product_attention(q, q, v, dropout_p=0.25) * 64 * 0.75
    assert_close(weights, weights.round())
    assert 0.72 < weights.mean() < 0.78
    assert not scaled_dot_product_attention(q, q, v, dropout_p=1.0).any()


def test_second_and_forward_derivatives():
    q, k, v, bias = inputs = leaves(*SHAPES["three axes"])

    def penalty(attend):
        return torch.autograd.grad(attend(q, k, v, bias).square().sum(), q, create_graph=True)[0]

    assert_same(penalty(scaled_dot_product_attention), penalty(unfused), inputs)
    tangents = tuple(torch.randn_like(x) for x in inputs)
    assert_close(*(torch.func.jvp(f, tuple(inputs), tangents) for f in (scaled_dot_product_attention, unfused)))


def test_autocast_and_compilation():
    qkv = leaves(*SHAPES["plain"][:3])
    with torch.autocast("cpu"):
        assert scaled_dot_product_attention(*qkv).dtype == torch.bfloat16
    compiled = torch.compile(scaled_dot_product_attention, fullgraph=True, backend="aot_eager")
    assert_same(compiled(*qkv, is_causal=True), unfused(*qkv, is_causal=True), qkv)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": torch.ones(2, 2, 7, 8), "value": torch.ones(2, 2, 7, 8)}, "^key .*enable_gqa"),
        ({"key": torch.ones(3, 4, 7, 8)}, "^key has shape"),
        ({"value": torch.ones(2, 4, 6, 8), "is_causal": True}, "^value has shape"),
        ({"query": torch.ones(8)}, "^query has shape"),
        ({"query": [1.0]}, "^query is of type"),
        ({"attn_mask": torch.ones(5, 6), "is_causal": True}, "^attn_mask has shape"),
        ({"attn_mask": torch.ones(5, 7, dtype=torch.int64)}, "^attn_mask has dtype"),
        ({"attn_mask": causal_lower_right(4, 7)}, "^attn_mask is for 4 queries"),
        ({"dropout_p": 1.5}, "^dropout_p is"),
    ],
)
def test_bad_input(change, message):
    arguments = dict(zip(("query", "key", "value"), leaves(*SHAPES["plain"][:3]), strict=True))
    with pytest.raises((TypeError, ValueError), match=message):
        scaled_dot_product_attention(**arguments | change)


DOCUMENTS = torch.stack([torch.arange(50) // 13, torch.arange(50) // 21])
MASK_MODS = {  # and whether each needs a byte per pair
    "causal": (lambda b, h, i, j: i >= j, False),
    "documents": (lambda b, h, i, j: DOCUMENTS[b][i] == DOCUMENTS[b, j], False),
    "empty rows": (lambda b, h, i, j: (j < i - 11) & (j > i - 30), False),
    "first block and window": (lambda b, h, i, j: (i >= j) & ((j < 16) | (j // 16 == i // 16)), False),
    "everything": (lambda b, h, i, j: i >= 0, False),
    "sinks and window": (lambda b, h, i, j: (i >= j) & ((j < 2) | (j > i - 9)), True),
    "one batch's documents": (lambda b, h, i, j: DOCUMENTS[0][i] == DOCUMENTS[0][j], False),
    "by head": (lambda b, h, i, j: (i - j).abs() <= 3 * h, True),
}


@pytest.mark.parametrize("name", MASK_MODS)
def test_flex_attention(name):
    mask_mod, is_dense = MASK_MODS[name]
    q, k, v = qkv = leaves((2, 4, 45, 8), (2, 2, 50, 8), (2, 2, 50, 6))
    blocks = create_block_mask(mask_mod, 2, 4 if is_dense else None, 45, 50, "cpu", (8, 16))
    visible = create_mask(mask_mod, 2, 4, 45, 50, "cpu")
    assert ("attn_mask" in as_masks(blocks, 2, 4)) == is_dense
    assert explain(flex_attention, *qkv, None, blocks, enable_gqa=True).backend
    out, lse = flex_attention(q, k, v, None, blocks, 0.3, True, True)
    assert_same(out, unfused(*qkv, visible, scale=0.3, enable_gqa=True), qkv)
    assert_close(lse, (0.3 * q @ k.repeat_interleave(2, 1).mT).masked_fill(~visible, -torch.inf).logsumexp(-1))


@pytest.mark.parametrize("fullgraph", [None, True])
def test_only_the_listed_blocks_count_and_a_captured_tensor_may_change(fullgraph):
    offset = torch.tensor(0)
    counts, indices = torch.tensor([[[1, 1, 1]]]).int(), torch.tensor([[[[0, 1, 2], [1, 0, 2], [2, 0, 1]]]]).int()
    full = torch.tensor([[[0, 0, 1]]]).int(), torch.arange(3).int().repeat(1, 1, 3, 1)
    blocks = BlockMask.from_kv_blocks(counts, indices, *full, 2, lambda b, h, i, j: i + offset >= j)
    attend = flex_attention
    if fullgraph is not None:
        torch.compiler.reset()
        attend = torch.compile(flex_attention, fullgraph=fullgraph, backend="aot_eager")
    for _ in range(2):
        visible, qkv = torch.block_diag(*torch.ones(3, 2, 2).tril(int(offset))).bool(), leaves(*[(2, 2, 6, 8)] * 3)
        visible[4:, :2] = True
        assert_same(attend(*qkv, block_mask=blocks), unfused(*qkv, visible), qkv)
        offset -= 1


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_pytorch_gets_a_score_mod_and_raises_for_bad_input():
    q = torch.randn(1, 2, 6, 16)
    assert_close(flex_attention(q, q, q, lambda score, b, h, i, j: score + j), unfused(q, q, q, torch.arange(6.0)))
    with pytest.raises((ValueError, RuntimeError), match="block_mask was created for"):
        flex_attention(q, q, q, None, create_block_mask(MASK_MODS["causal"][0], None, None, 5, 6, "cpu"))
