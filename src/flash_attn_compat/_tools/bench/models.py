"""Whole transformers models on our attention, beside the library's own settings.

The weights are random, since speed does not depend on them and nothing need be downloaded.
"""

import copy
import math
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ... import register_transformers
from .peers import Peer
from .shapes import Shape
from .timing import Call
from .workloads import Workload

_OURS = "flash_attn_compat"
_NEW_TOKENS = 256  # that a cache has room for


def prompt(shape: Shape) -> Workload:
    """The time to the first token."""
    model = _smollm2(shape)
    tokens = torch.randint(model.config.vocab_size, (shape.batch, shape.tokens))

    def on(attention: str) -> Call:
        switched = _with_attention(model, attention)
        return lambda: switched(tokens, logits_to_keep=1).logits

    return _workload(model, on(_OURS), {"SDPA": lambda: Peer(on("sdpa"))})


def decode(shape: Shape) -> Workload:
    """One step of generation. Ours reads a static cache."""
    library, model = import_module("transformers"), _smollm2(shape)
    token = torch.zeros(shape.batch, 1, dtype=torch.long)
    k, v = (shape.random(shape.batch, shape.heads_k, shape.tokens, shape.head_dim) for _ in "kv")
    capacity = shape.tokens + _NEW_TOKENS

    def on(attention: str, new_cache: Callable[..., Any]) -> Call:
        switched = _with_attention(model, attention)
        cache, length = None, capacity

        def step() -> Tensor:
            nonlocal cache, length
            if length == capacity:
                cache, length = new_cache(config=switched.config), shape.tokens
                for layer in range(model.config.num_hidden_layers):
                    cache.update(k, v, layer, {"cache_position": torch.arange(length)})
            length += 1
            return switched(token, past_key_values=cache).logits

        return step

    static = partial(library.StaticCache, max_cache_len=capacity)
    rivals: dict[str, Callable[[], Peer]] = {
        "SDPA": lambda: Peer(on("sdpa", library.DynamicCache)),
        "SDPA, static cache": lambda: Peer(on("sdpa", static)),
        "eager": lambda: Peer(on("eager", library.DynamicCache)),
    }
    return _workload(model, on(_OURS, static), rivals)


def ragged(shape: Shape) -> Workload:
    """Every token's last hidden state. Ours packs the prompts into one row."""
    model = _smollm2(shape).model
    ours, stock = _with_attention(model, _OURS), _with_attention(model, "sdpa")
    prompts = [torch.randint(1, model.config.vocab_size, (length,)) for length in shape.ragged_lengths()]
    positions = torch.cat([torch.arange(len(tokens)) for tokens in prompts])[None]
    packed, padded = torch.cat(prompts)[None], pad_sequence(prompts, batch_first=True)

    def states(model: Any, tokens: Tensor, **options: Tensor) -> Tensor:
        return model(tokens, use_cache=False, **options).last_hidden_state

    rivals: dict[str, Callable[[], Peer]] = {
        "SDPA, padded": lambda: Peer(
            partial(states, stock, padded, attention_mask=padded > 0), lambda x: x[padded > 0]
        ),
        "SDPA, packed": lambda: Peer(partial(states, stock, packed, position_ids=positions)),
        "SDPA, one by one": lambda: Peer(lambda: [states(stock, x[None])[0] for x in prompts], torch.cat),
    }
    return _workload(model, partial(states, ours, packed, position_ids=positions), rivals)


def image(shape: Shape) -> Workload:
    side = 16 * math.isqrt(shape.tokens)
    model = _model("ViTModel", shape, layers=12, image_size=side)
    pixels = shape.random(shape.batch, 3, side, side)

    def on(attention: str) -> Call:
        switched = _with_attention(model, attention)
        return lambda: switched(pixels).last_hidden_state

    return _workload(model, on(_OURS), {"SDPA": lambda: Peer(on("sdpa"))})


def _workload(model: Any, ours: Call, peers: dict[str, Callable[[], Peer]]) -> Workload:
    return Workload(ours, peers, layers=model.config.num_hidden_layers)


def _smollm2(shape: Shape) -> Any:
    options = {"vocab_size": 64 if shape.quick else 49152, "tie_word_embeddings": True}
    return _model("LlamaForCausalLM", shape, layers=30, num_key_value_heads=shape.heads_k, **options)


def _model(name: str, shape: Shape, layers: int, **options: Any) -> Any:
    register_transformers()
    architecture = getattr(import_module("transformers"), name)
    config = architecture.config_class(
        num_hidden_layers=1 if shape.quick else layers,
        num_attention_heads=shape.heads,
        hidden_size=shape.heads * shape.head_dim,
        intermediate_size=1536,
        **options,
    )
    return architecture(config).to(shape.dtype).eval()


def _with_attention(model: Any, attention: str) -> Any:
    """A copy that shares the weights."""
    switched = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    switched.set_attn_implementation(attention)
    return switched
