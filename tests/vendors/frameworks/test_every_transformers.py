"""What works under the alias in each transformers from 4.36 on. run.sh starts this under `run --fa3`."""

import pytest
import torch
import transformers
from torch.testing import assert_close

from flash_attn_compat import bert_padding, explain
from tests.support.tiny_transformers import MASKS, assert_same_tokens, batch, generated_logits, pair

NAMES = [f"flash_attention_{n}" for n in (2, 3, 4) if hasattr(transformers.utils, f"is_flash_attn_{n}_available")]
pytestmark = pytest.mark.parametrize("name", NAMES)


@pytest.mark.parametrize("kind", ["llama", "mistral", "phi"])
def test_forward_and_generate(name, kind):
    ours, eager = pair(name, kind)
    for rows in MASKS["none"], MASKS["left"]:
        assert_same_tokens(ours, eager, batch(rows))
    inputs = batch(MASKS["left"])
    if kind == "mistral" and transformers.__version__ < "4.45":
        with pytest.raises(NotImplementedError, match="padded batch past sliding_window=5"):
            generated_logits(ours, inputs)
        inputs = batch(MASKS["none"])
    assert_close(generated_logits(ours, inputs), generated_logits(eager, inputs), atol=1e-4, rtol=1e-4)
    assert explain(ours, **inputs).backend


def test_gradients(name):
    inputs, gradients = batch(MASKS["right"]), []
    for model in pair(name, "llama"):
        model(**inputs).logits[inputs["attention_mask"].bool()].square().mean().backward()
        gradients.append({key: p.grad for key, p in model.named_parameters()})
    assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("options", [{}, {"torch_dtype": torch.float32}, {"torch_dtype": torch.bfloat16}])
def test_from_pretrained(name, tmp_path, options):
    _, eager = pair(name, "llama", initializer_range=0.05)
    eager.save_pretrained(tmp_path)
    ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation=name, **options)
    tokens = batch(["1" * 9])["input_ids"]
    tolerance = 4 * torch.finfo(ours.dtype).eps
    assert_close(ours(tokens).logits.float(), eager(tokens).logits, atol=tolerance, rtol=tolerance)
    assert explain(ours, tokens).backend


def test_only_transformers_own_code_gets_the_old_unpad_input(name):
    from flash_attn.bert_padding import unpad_input

    pair(name, "llama")
    assert unpad_input is bert_padding.unpad_input
