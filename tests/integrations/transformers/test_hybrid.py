"""Models with a gated delta rule. tests/vendors/frameworks tries every type of them."""

import pytest
import torch
from torch.testing import assert_close

from flash_attn_compat import KVCache
from flash_attn_compat._core.delta_rule.request import Request
from tests.support.tiny_transformers import CACHE, GQA, MASKS, VERSION_4, batch, generated_logits, pair

SETTINGS = GQA | {
    "layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1], "linear_num_key_heads": 2,
    "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 24,
}  # fmt: skip
LENGTHS = [6, 1, 6]
PACKINGS = {
    "position_ids": torch.cat([torch.arange(length) for length in LENGTHS])[None],
    "seq_idx": torch.arange(3).repeat_interleave(torch.tensor(LENGTHS))[None],
    "cu_seq_lens_q": torch.tensor([0, 6, 7, 13, 19, 20, 26], dtype=torch.int32),
}


@pytest.fixture(params=["qwen3_next", *["qwen3_5_text"] * (not VERSION_4)])
def models(request, implementation):
    models = pair(implementation, request.param, **SETTINGS)
    for model in models:  # as initialised, the state is forgotten within a token or two
        model.model.layers[0].linear_attn.A_log.data.copy_(torch.linspace(-5, -1, 4))
    return models


def test_generating_reaches_our_kernels_only_if_asked(models, calls):
    ours, eager = models
    right = generated_logits(eager, batch(MASKS["left"]))
    assert not calls
    cache = {} if VERSION_4 else {CACHE: KVCache(ours.config)}
    assert_close(generated_logits(ours, batch(MASKS["left"]), **cache), right, atol=1e-4, rtol=1e-4)
    assert [call.recurrent for call in calls if isinstance(call, Request)] == [False] + [True] * 5


@pytest.mark.parametrize("name", PACKINGS)
def test_a_recurrence_that_we_lack_refuses_packed_samples(implementation, name):
    mixed = {"layer_types": SETTINGS["layer_types"], "num_local_experts": 2}
    (ours, eager), tokens = pair(implementation, "minimax", **GQA, **mixed), batch(["1" * 13] * 2)["input_ids"]
    assert_close(ours(tokens).logits, eager(tokens).logits, atol=1e-4, rtol=1e-4)
    with pytest.raises(NotImplementedError, match="MiniMaxLightningAttention cannot keep these packed samples apart"):
        ours(tokens, **{name: PACKINGS[name]})
    compiled = torch.compile(ours, backend="eager")
    assert_close(compiled(tokens, position_ids=torch.arange(13)[None]).logits, ours(tokens).logits)
    with pytest.raises(RuntimeError, match="MiniMaxLightningAttention cannot keep these packed samples apart"):
        compiled(tokens, **{name: PACKINGS[name]})


@pytest.mark.parametrize("name", PACKINGS)
def test_packed_samples_train_apart(models, name):
    (ours, eager), tokens = models, batch(["1" * 13] * 2)["input_ids"]
    with torch.no_grad():
        cached = ours(tokens, **{name: PACKINGS[name]}).logits
    ours.train().gradient_checkpointing_enable({"use_reentrant": False})  # which reruns a layer without its model
    packed = ours(tokens, **{name: PACKINGS[name]}, use_cache=False).logits
    apart = torch.cat([eager(part, use_cache=False).logits for part in tokens.split(LENGTHS, 1)], 1)
    assert_close((packed, cached), (apart, apart), atol=1e-4, rtol=1e-4)
    gradients = (
        torch.autograd.grad(x.square().mean(), [*model.parameters()]) for x, model in [(packed, ours), (apart, eager)]
    )
    assert_close(*gradients, atol=1e-4, rtol=1e-3)
