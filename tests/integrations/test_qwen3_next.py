from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from transformers import Qwen3NextConfig, Qwen3NextForCausalLM
from transformers.models.qwen3_next import modeling_qwen3_next as modeling

from flash_attn_compat import explain, register_transformers
from flash_attn_compat._core.delta_rule.op import DELTA_RULE
from flash_attn_compat._integrations.transformers import qwen3_next


@pytest.fixture
def model():
    register_transformers()
    torch.manual_seed(0)
    config = Qwen3NextConfig(
        vocab_size=100, hidden_size=32, intermediate_size=32, num_hidden_layers=3, mlp_only_layers=[0, 1, 2],
        layer_types=["linear_attention", "full_attention", "linear_attention"],
        num_attention_heads=4, num_key_value_heads=2, head_dim=16, initializer_range=0.2,
        linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=16, linear_value_head_dim=24,
    )  # fmt: skip
    model = Qwen3NextForCausalLM(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # as initialised, the state is forgotten within a token or two
            parameter.data.uniform_(-5, -1)
    return model


def test_same_logits_and_tokens_as_stock(model, monkeypatch):
    ids, mask = torch.randint(1, 100, (2, 70)), torch.ones(2, 70, dtype=torch.long)
    mask[1, :9] = 0
    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    calls, run = [], DELTA_RULE.run
    monkeypatch.setattr(DELTA_RULE, "run", lambda request: calls.append(request.recurrent) or run(request))
    stock = model.generate(ids, attention_mask=mask, pad_token_id=0, **options)
    assert not calls, "this model has not asked for us"

    model.set_attn_implementation("flash_attn_compat")
    ours = model.generate(ids, attention_mask=mask, pad_token_id=0, **options)
    assert calls == [False] * 2 + [True] * 10
    assert torch.equal(ours.sequences, stock.sequences)
    torch.testing.assert_close(ours.logits, stock.logits, rtol=1e-4, atol=1e-4)
    assert explain(model, ids).backend == "cpu"


def test_same_gradients_as_stock(model):
    ids = torch.randint(1, 100, (2, 70))
    stock = torch.autograd.grad(model(ids, labels=ids, use_cache=False).loss, list(model.parameters()))
    model.set_attn_implementation("flash_attn_compat")
    for layer in model.model.layers:  # the backward pass reruns each of them outside the model's forward
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    ours = torch.autograd.grad(model(ids, labels=ids, use_cache=False).loss, list(model.parameters()))
    torch.testing.assert_close(ours, stock, rtol=1e-3, atol=2e-5)


def test_registering_twice_wraps_once(model):
    before = modeling.torch_chunk_gated_delta_rule
    register_transformers()
    assert modeling.torch_chunk_gated_delta_rule is before


def test_packed_sequences_are_kept_apart(model, monkeypatch):
    monkeypatch.setattr(qwen3_next._running, "asked_for_us", True)
    q, k, v = torch.randn(3, 1, 9, 2, 8)
    g, beta = -torch.rand(1, 9, 2), torch.rand(1, 9, 2)
    layer = modeling.torch_chunk_gated_delta_rule
    packed = layer(q, k, v, g, beta, use_qk_l2norm_in_kernel=True, cu_seqlens=torch.tensor([0, 4, 9]))[0]
    alone = layer(*(x[:, 4:] for x in (q, k, v, g, beta)), use_qk_l2norm_in_kernel=True)[0]
    torch.testing.assert_close(packed[:, 4:], alone)
    with pytest.raises(ValueError, match="seq_idx"):
        layer(q, k, v, g, beta, seq_idx=torch.zeros(1, 9))
