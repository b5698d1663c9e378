from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flash_attn_compat.layers.patch_embed import PatchEmbed
from flash_attn_compat.modules.block import Block, ParallelBlock, StochasticDepth
from flash_attn_compat.modules.embedding import BertEmbeddings
from flash_attn_compat.modules.mha import MHA
from flash_attn_compat.modules.mlp import GatedMlp
from flash_attn_compat.ops.triton.layer_norm import RMSNorm
from tests.support.formulas import assert_same, leaves, norm


@pytest.mark.parametrize("fused", [False, True])
def test_a_llama_block_against_the_definition(fused):
    mlp = partial(GatedMlp, activation=nn.functional.silu, multiple_of=8, bias1=False, bias2=False)
    block = Block(16, partial(MHA, num_heads=2), mlp, RMSNorm, fused_dropout_add_ln=fused).double()
    inputs = x, residual = leaves((2, 5, 16), (2, 5, 16))
    total = x + residual + block.mixer(norm(x + residual, block.norm1.weight, None, 1e-5, True))
    value, gate = (norm(total, block.norm2.weight, None, 1e-5, True) @ block.mlp.fc1.weight.T).split(48, -1)
    expected = (value * gate * gate.sigmoid()) @ block.mlp.fc2.weight.T, total
    assert_same(block(x, residual), expected, [*inputs, *block.parameters()])


@pytest.mark.parametrize("fused", [False, True])
def test_the_residual_stream_stays_in_fp32(fused):
    block = Block(64, fused_dropout_add_ln=fused, residual_in_fp32=True).bfloat16()
    outputs = block(*block(torch.randn(1, 3, 64).bfloat16()))
    assert [x.dtype for x in outputs] == [torch.bfloat16, torch.float32]


def test_the_gradients_of_16_bit_parameters_are_summed_in_fp32():
    block, embeddings = Block(8, nn.Identity, nn.Identity).bfloat16(), BertEmbeddings(8, 1, 1, 1).bfloat16()
    (x, dout), ids = (1 + torch.randn(2, 1, 4096, 8)).bfloat16(), torch.zeros(1, 4096, dtype=torch.long)
    patches = PatchEmbed(64, 1, 8, 8, nn.LayerNorm).bfloat16()
    outs = block(x)[0], embeddings(ids, ids, ids), patches(x.view(1, 8, 64, 64))
    for gradient in torch.autograd.grad(
        outs, [block.norm1.bias, patches.norm.bias, *embeddings.parameters()], [dout] * 3
    ):
        assert_close(gradient.flatten(), dout.double().sum((0, 1)).bfloat16())


def test_a_fused_parallel_block_sums_in_fp32():
    block, x = ParallelBlock(8, nn.Identity, nn.Identity, fused_dropout_add_ln=True).half(), torch.randn(1, 2, 8).half()
    x[..., 0] = 40000
    assert_close(block(x, x, x)[0], norm(x, 1, None, 0, False).half())


def test_stochastic_depth_drops_whole_samples():
    layer, x = StochasticDepth(0.75, "row"), torch.ones(64, 2, 3)
    assert layer(x).flatten(1).unique(dim=0).tolist() == [[0] * 6, [4] * 6]
    assert_close(layer.eval()(x), x)
