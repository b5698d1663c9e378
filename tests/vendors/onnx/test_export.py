"""An exported graph holds only standard operators, takes other lengths than its example's, and matches eager."""

import onnx
import onnxruntime
import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from transformers import AutoModel, AutoTokenizer

import flash_attn_compat as fa
from flash_attn_compat import fa3
from tests.test_docs import ROOT, snippets

pytestmark = pytest.mark.filterwarnings("ignore")
SLOPES, SINKS = torch.tensor([0.1, 0.2, 0.3, 0.4]), torch.tensor([1.0, -1.0, 2.0, 0.0])


class Wrapped(torch.nn.Module):
    def __init__(self, function, model=None):
        super().__init__()
        self.function, self.model = function, model

    def forward(self, *inputs):
        return self.function(*inputs)


def check(module, example, others, path, dynamo):
    """The first two axes of each input are dynamic, apart from heads and channels."""
    axes = [range(min(2, x.dim() - 2 * x.is_floating_point())) for x in example]
    names = [f"input{index}" for index in range(len(example))]
    if dynamo:
        dynamic = {"dynamic_shapes": (tuple(dict.fromkeys(own, Dim.DYNAMIC) for own in axes),)}
    else:
        dynamic = {"dynamic_axes": dict(zip(names, map(list, axes), strict=True))}
    torch.onnx.export(module.eval(), tuple(example), path, input_names=names, dynamo=dynamo, verbose=False, **dynamic)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    session = onnxruntime.InferenceSession(path)
    for inputs in others:
        got = session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)})
        with torch.no_grad():
            assert_close(list(map(torch.from_numpy, got)), tree_leaves(module(*inputs)), rtol=1e-4, atol=2e-5)


def dense(batch, seqlen_q, seqlen_k):
    return torch.randn(batch, seqlen_q, 4, 16), torch.randn(batch, seqlen_k, 2, 16), torch.randn(batch, seqlen_k, 2, 16)


def packed(*lengths):
    offsets = torch.tensor([0, *lengths]).cumsum(0).int()
    return *(x[0] for x in dense(1, sum(lengths) + 2, sum(lengths) + 2)), offsets


def cached(batch, capacity):
    return *dense(batch, 2, capacity), torch.randint(capacity, (batch,), dtype=torch.int32)


def masked(q, k, v):
    """Each mask comes from the inputs, so that it follows their lengths."""
    bias, ends = (q[..., :1] * k[:, None, :, 0, 0, None].transpose(2, 3)).transpose(1, 2), (q[..., 0, 1] > -1).long()
    ranges = torch.stack([torch.zeros_like(ends), ends * k.shape[1]], -1)
    mask, tree = k[:, None, None, :, 0, 1] > -1, q[:, :, None, 0, 2] <= q[:, None, :, 0, 2]
    return fa.flash_attn_func(q, k, v, attn_bias=bias, attn_mask=mask, key_ranges=ranges, tree_mask=tree)


DENSE = dense(2, 5, 7), [dense(3, 40, 33), dense(1, 1, 50)]
PACKED = packed(3, 4), [packed(30, 0, 1, 17), packed(9)]
CALLS = {
    "plain": (fa.flash_attn_func, *DENSE),
    "every option": (
        lambda *qkv: fa.flash_attn_func(*qkv, 0.0, 0.3, True, (9, 0), 3.0, SLOPES, False, True, s_aux=SINKS)[:2],
        *DENSE,
    ),
    "masks": (masked, *DENSE),
    "chunks": (lambda *qkv: fa3.flash_attn_func(*qkv, causal=True, attention_chunk=4), *DENSE),
    "varlen": (lambda q, k, v, cu: fa.flash_attn_varlen_func(q, k, v, cu, cu, 30, 30, causal=True), *PACKED),
    "varlen with a computed bound": (
        lambda q, k, v, cu: fa.flash_attn_varlen_func(q, k, v, cu, cu, *[(cu[1:] - cu[:-1]).max()] * 2),
        *PACKED,
    ),
    "cache": (
        lambda q, k, v, lengths: fa.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, causal=True),
        cached(2, 7),
        [cached(5, 60)],
    ),
}


@pytest.mark.parametrize("dynamo", [True, False], ids=["torch.export", "TorchScript"])
@pytest.mark.parametrize("name", CALLS)
def test_calls(name, dynamo, tmp_path):
    function, example, others = CALLS[name]
    check(Wrapped(function), example, others, tmp_path / "call.onnx", dynamo)


def test_the_manuals_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(*snippets(ROOT / "docs" / "training.md"), {})
    onnx.checker.check_model("attention.onnx")


def test_a_real_model_with_padding(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    fa.register_transformers()
    model, tokenizer = (
        AutoModel.from_pretrained(name, attn_implementation="flash_attn_compat"),
        AutoTokenizer.from_pretrained(name),
    )

    def tokens(*texts):
        batch = tokenizer(list(texts), padding=True, return_tensors="pt")
        return batch["input_ids"], batch["attention_mask"]

    def embed(ids, mask):
        return model(input_ids=ids, attention_mask=mask).last_hidden_state * mask[..., None]

    longer = tokens("Attention weighs each key by its match with the query. " * 9, "Short.", "A third sentence.")
    check(Wrapped(embed, model), tokens("An example sentence.", "Another."), [longer], tmp_path / "model.onnx", True)
