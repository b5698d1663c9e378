"""Tiny random models of transformers, on our attention and on eager attention."""

import inspect

import torch
import transformers
from torch.testing import assert_close

VERSION_4 = transformers.__version__.startswith("4.")
CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"
SIZES = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4,
    "max_position_embeddings": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    "tie_word_embeddings": False,  # tied, a random model repeats one token whatever attention does
    "initializer_range": 0.3,  # large enough that attention is far from uniform
}  # fmt: skip
GQA = {"num_key_value_heads": 2, "head_dim": 8}
DECODERS = {
    "llama": GQA,
    "mistral": {**GQA, "sliding_window": 5},
    "gemma2": {**GQA, "sliding_window": 5, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 4},
    "gpt_oss": {**GQA, "sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1},
}
MASKS = {
    "none": ["1111111111111"] * 3,
    "left": ["1111111111111", "0000111111111", "0000000000001"],
    "right": ["1111111111111", "1111111110000", "1000000000000"],
    "both": ["0111111111110", "0001111111000", "0000000000000"],
}


def pair(implementation, kind, auto=transformers.AutoModelForCausalLM, **settings):
    """The same weights on our attention and on eager attention."""
    models = []
    for name in implementation, "eager":
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **{**SIZES, **DECODERS.get(kind, {}), **settings})
        models.append(auto.from_config(config, attn_implementation=name).eval())
    assert models[0].config._attn_implementation == implementation
    return models


def batch(rows):
    mask = torch.tensor([[int(bit) for bit in row] for row in rows])
    tokens = torch.randint(3, 64, mask.shape, generator=torch.Generator().manual_seed(1))
    return {"input_ids": tokens * mask, "attention_mask": mask}


def assert_same_tokens(ours, eager, inputs):
    real = inputs["attention_mask"].bool()
    with torch.no_grad():
        assert_close(ours(**inputs)[0][real], eager(**inputs)[0][real], atol=1e-4, rtol=1e-4)


def generated_logits(model, inputs, **options):
    options |= {"output_scores": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(**inputs, min_new_tokens=6, max_new_tokens=6, do_sample=False, **options).scores)
