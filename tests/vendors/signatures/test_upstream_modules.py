"""Upstream's modules run here on their plain PyTorch paths. Their state dicts load into ours, and results agree."""

import os
import sys
from functools import partial
from importlib import import_module
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flash_attn_compat.ops.triton import rotary
from tests.support.formulas import assert_same, leaves

NAMES = ["modules.mha", "modules.mlp", "modules.block", "modules.embedding", "layers.patch_embed"]
X, X_KV, TOKENS = *leaves((2, 7, 32), (2, 9, 32)), torch.arange(14).view(2, 7)
MASK = torch.arange(9) < torch.tensor([[9], [8]])
HOLES = torch.tensor([[1, 0, 1, 1, 0, 1, 0], [0, 0, 1, 1, 1, 1, 1]]).bool()


def gather(package):
    return SimpleNamespace(**{k: v for name in NAMES for k, v in vars(import_module(f"{package}.{name}")).items()})


@pytest.fixture(scope="module")
def packages():
    """What needs a GPU is made to look missing, except the rotary kernel, for which ours stands in."""
    root = ModuleType("flash_attn")
    root.__path__ = [f"{os.environ['FLASH_ATTN_SOURCE']}/flash_attn"]
    stand_ins = {
        "flash_attn": root,
        "flash_attn.ops.triton.rotary": rotary,
        "torchvision.ops": SimpleNamespace(StochasticDepth=nn.Identity),
    } | dict.fromkeys(f"flash_attn.ops.{name}" for name in ("activations", "fused_dense", "triton.layer_norm"))
    with pytest.MonkeyPatch.context() as patch:
        for name, module in stand_ins.items():
            patch.setitem(sys.modules, name, module)
        return gather("flash_attn"), gather("flash_attn_compat")


def block(p, name="Block", mixer=None, **options):
    returns = {"return_residual": options.get("return_residual", False)}
    options = {"mlp_cls": partial(p.GatedMlp, **returns)} | options
    return getattr(p, name)(32, partial(p.MHA, num_heads=4, **returns, **mixer or {}), **options)


CASES = {
    "mha": (lambda p: p.MHA(32, 4, softmax_scale=0.2, qkv_proj_bias=False, return_residual=True), X),
    "rotary": (lambda p: p.MHA(32, 4, causal=True, rotary_emb_dim=4, rotary_emb_base=50), X),
    "xpos": (lambda p: p.MHA(32, 4, 2, rotary_emb_dim=8, rotary_emb_scale_base=9, rotary_emb_interleaved=True), X),
    "dwconv": (lambda p: p.MHA(32, 4, dwconv=True), X),
    "holes": (lambda p: p.MHA(32, 4), X, None, HOLES),
    "causal with holes": (lambda p: p.MHA(32, 4, causal=True), X, None, HOLES),
    "cross": (lambda p: p.MHA(32, 4, 2, cross_attn=True, causal=True), X, X_KV, MASK),
    "mlp": (lambda p: p.Mlp(32, out_features=5, bias2=False), X),
    "glu": (lambda p: p.GatedMlp(32), X),
    "swiglu": (lambda p: p.GatedMlp(32, 20, activation=nn.functional.silu, multiple_of=8), X),
    "default block": (lambda p: p.Block(64), torch.cat([X, -X], -1).detach()),
    "prenorm": (block, X, X.detach().cos()),
    "no mlp": (partial(block, mlp_cls=nn.Identity), X),
    "subset": (partial(block, mixer={"cross_attn": True}), X, None, slice(0, 1)),
    "postnorm": (partial(block, prenorm=False), X),
    "postnorm with residuals": (partial(block, prenorm=False, return_residual=True), X),
    "parallel": (partial(block, name="ParallelBlock"), X, X.detach().sin(), X.detach().cos()),
    "tied": (partial(block, name="ParallelBlock", tied_norm=True), X),
    "gpt2": (lambda p: p.GPT2Embeddings(8, 14, 9, padding_idx=1, word_embed_proj_dim=4), TOKENS),
    "bert": (lambda p: p.BertEmbeddings(8, 14, 9, 2), TOKENS),
    "bert with ids": (lambda p: p.BertEmbeddings(8, 14, 9, 2), TOKENS, TOKENS % 5, TOKENS % 2),
    "patches": (lambda p: p.PatchEmbed((4, 6), (2, 3), 3, 8, nn.LayerNorm), *leaves((2, 3, 4, 6))),
}


@pytest.mark.parametrize("case", CASES)
def test_weights_attributes_outputs_and_gradients(packages, case):
    build, *arguments = CASES[case]
    theirs, ours = (build(package).double() for package in packages if torch.manual_seed(0))
    assert_close(ours.state_dict(), theirs.state_dict())  # one seed gives the same initial weights
    assert list(ours.state_dict()) == list(theirs.state_dict())  # an optimizer's state goes by order
    for name, module in theirs.named_modules():
        assert {*vars(module), *module._modules} <= set(dir(ours.get_submodule(name)))
    for parameter in theirs.parameters():
        nn.init.normal_(parameter, std=0.3)
    ours.load_state_dict(theirs.state_dict())
    weights = dict(theirs.named_parameters())
    # Both compute rotary angles in fp32.
    tolerances = {"atol": 1e-5, "rtol": 1e-5} if hasattr(ours, "rotary_emb") else {}
    actual = torch.func.functional_call(ours, weights, tuple(arguments))
    assert_same(actual, theirs(*arguments), list(weights.values()), **tolerances)


def test_alibi_slopes(packages):
    for heads in range(1, 40):
        assert_close(*(package.get_alibi_slopes(heads) for package in packages))
