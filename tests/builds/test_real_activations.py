"""The 16-bit products on the queries, keys and values of a trained model, on this processor's instruction sets."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer

from tests.support.attention.rounding import NARROW, times_the_rounding

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the demo's


@pytest.fixture(scope="module")
def layers():
    text = (Path(__file__).parents[2] / "LICENSE").read_text()
    model = AutoModel.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="sdpa")
    name = "scaled_dot_product_attention"
    with torch.no_grad(), mock.patch.object(functional, name, wraps=getattr(functional, name)) as attention:
        model(**AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt"))
    assert attention.call_count == model.config.num_hidden_layers
    return [[x.transpose(1, 2) for x in call.args[:3]] for call in attention.call_args_list]


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_each_channels_error_is_within_twice_the_rounding(layers, dtype, instruction_set):
    errors = [times_the_rounding(*(x.to(dtype) for x in layer), causal=True, by_channel=True) for layer in layers[::2]]
    print(f"at most {max(errors):.2f}")
    assert max(errors) < 2, errors
