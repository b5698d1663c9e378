"""Our gated delta rule and causal convolution in the hybrid models whose attention is ours."""

import inspect
import re
import threading
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.activations import ACT2FN

from ..._core.dispatch import torch_private
from ...linear import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from .deferred import tracing
from .names import is_served
from .packing import describing, sample_starts
from .patterns import Sequences

_ASKED = "flash_attn_compat_layers"  # a keyword argument, by which a model tells its layers to use our functions
_FORGET = -100.0  # a log decay that leaves nothing of the state
# Recurrences that we lack. Given seq_idx, these functions keep samples apart or raise.
_TAKING_SEQ_IDX = {"mamba2_chunk_scan", "chunk_kimi_delta_attention", "dynamic_causal_conv1d_fn"}
_OTHER_LAYERS = {*_TAKING_SEQ_IDX, "mamba_selective_scan"}
_OTHER_CLASSES = re.compile(
    r"(amba2?Mixer|H1Mixer|MambaLayer|(Lightning|Delta|Glm5NextTextLinear)Attention|DynamicShortConvolution|Rglru)$"
)


class _RunningLayer(threading.local):
    asked_for_us = False
    seq_idx: Tensor | None = None  # (batch or 1, tokens), if the rows are packed


_running = _RunningLayer()


def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, dilation: int = 1, **_: Any
) -> Tensor:
    """x is (batch, channels, tokens), and weight (channels, width). No token reads another sample's."""
    tokens, ids = x.transpose(1, 2), _running.seq_idx  # the layers keep the channels innermost
    taps, length = weight.t().contiguous().float(), tokens.shape[1]
    if ids is not None:  # a cache puts its state in front
        ids = pad(ids - ids[:, :1], (length - ids.shape[1], 0))[..., None]
    out = tokens * taps[-1]
    for back in range(1, len(taps)):
        shift = back * dilation
        earlier = tokens[:, :-shift]
        if ids is not None:
            earlier = earlier.where(ids[:, shift:] == ids[:, :-shift], 0)
        out[:, shift:].addcmul_(earlier, taps[-1 - back])
    return _finish(out, bias, activation).to(x.dtype).transpose(1, 2)


def causal_conv1d_update(
    x: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    """Continues from the tokens in `conv_state`, and moves the latest ones into it."""
    tokens, width = torch.cat([conv_state, x], -1), weight.shape[-1]
    conv_state.copy_(tokens[..., -conv_state.shape[-1] :])
    windows = tokens[..., 1 - width - x.shape[-1] :].unfold(-1, width, 1).transpose(1, 2)
    return _finish((windows * weight.float()).sum(-1), bias, activation).to(x.dtype).transpose(1, 2)


def _finish(out: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    out = out if bias is None else out + bias
    return out if activation is None else ACT2FN[activation](out)


def _delta_rule(ours: Callable[..., Any]) -> Callable[..., Any]:
    def delta_rule(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **arguments: Any) -> Any:
        if (ids := _running.seq_idx) is not None and g.shape[1] > 1:
            # Unlike offsets, this holds for a batch of rows, and leaves one state in each row for a cache.
            g = g.masked_fill(pad(ids[:, 1:] != ids[:, :-1], (1, 0))[:, : g.shape[1], None], _FORGET)
        # The layer also passes on all that the model was called with.
        names = "initial_state", "output_final_state", "use_qk_l2norm_in_kernel"
        return ours(query, key, value, g=g, beta=beta, **{name: arguments[name] for name in names if name in arguments})

    return delta_rule


_chunked, _recurrent = _delta_rule(chunk_gated_delta_rule), _delta_rule(fused_recurrent_gated_delta_rule)
# By the name that a function has in a model's module or, in transformers 4, in its layer.
_OURS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": causal_conv1d,
    "causal_conv1d_update": causal_conv1d_update,
    "torch_chunk_gated_delta_rule": _chunked,
    "torch_recurrent_gated_delta_rule": _recurrent,
    "chunk_gated_delta_rule": _chunked,
    "recurrent_gated_delta_rule": _recurrent,
}


def serve_linear_layers(module: ModuleType, classes: list[Any]) -> None:
    """transformers has no switch for these layers: they call functions of their module, and do not keep the config."""
    names = vars(module)
    others = tuple(kind for kind in classes if _OTHER_CLASSES.search(kind.__name__))
    for kind in classes if others else ():
        if kind.__name__.endswith("Model") and "layers" in _code(kind).co_names:
            by_signature = all("seq_idx" in _code(other).co_varnames for other in others)
            kind.forward = _refusing_packed(kind.forward, others, by_signature or bool(_TAKING_SEQ_IDX & names.keys()))
    in_module = callable(names.get("causal_conv1d_fn")) and "torch_causal_conv1d_update" not in names
    if "torch_chunk_gated_delta_rule" not in names and (not in_module or _OTHER_LAYERS & names.keys()):
        return
    for name in _OURS.keys() & names.keys() if in_module else ():
        names[name] = _switch(_OURS[name], names[name])
    for kind in classes:
        uses = _code(kind).co_names
        if any(base.__name__ == "GradientCheckpointingLayer" for base in kind.__mro__):
            kind.forward = _listening(kind.forward)
        elif "layers" in uses and any(name.startswith("create_") and name.endswith("_mask") for name in uses):
            kind.forward = _announcing(kind.forward, indexed="create_compression_mask" in uses)
        for name in _OURS.keys() & uses if not in_module else ():
            setattr(kind, name, _switched_attribute(name))


def _code(kind: Any) -> Any:
    return inspect.unwrap(kind.forward).__code__


def _by_name(positional: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**dict(zip(positional, args)), **kwargs}  # noqa: B905  # torch 2.6 cannot compile `strict`


def _refusing_packed(forward: Callable[..., Any], others: tuple[type, ...], takes_seq_idx: bool) -> Callable[..., Any]:
    """The state of a layer of those kinds would run on from one packed sample into the next."""
    positional = list(inspect.signature(forward).parameters)[1:]

    @wraps(forward)
    def run_model(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = _by_name(positional, args, kwargs)
        is_told = takes_seq_idx and given.get("seq_idx") is not None
        samples = _seq_idx(given) if is_served(self.config) and not is_told else None
        if samples is not None and (found := [layer for layer in self.modules() if isinstance(layer, others)]):
            refusal = f"{type(found[0]).__name__} cannot keep these packed samples apart; pad them instead"
            if not tracing():
                raise NotImplementedError(refusal)
            torch_private.assert_in_graph((samples == 0).all(), refusal)
        return forward(self, *args, **kwargs)

    return run_model


def _switch(ours: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stock)
    def function(*args: Any, **kwargs: Any) -> Any:
        return (ours if _running.asked_for_us else stock)(*args, **kwargs)

    return function


def _switched_attribute(name: str) -> property:
    return property(
        lambda layer: _OURS[name] if _running.asked_for_us else vars(layer)[name],
        lambda layer, function: vars(layer).update({name: function}),
    )


def _announcing(forward: Callable[..., Any], indexed: bool) -> Callable[..., Any]:
    positional = list(inspect.signature(forward).parameters)[1:]

    @wraps(forward)
    def run_model(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_served(self.config):
            seq_idx = _seq_idx(_by_name(positional, args, kwargs))
            kwargs |= {_ASKED: True} if seq_idx is None else {_ASKED: True, "seq_idx": seq_idx}
            if seq_idx is not None and indexed and not tracing():
                kwargs = _offsets(seq_idx) | {name: x for name, x in kwargs.items() if x is not None}
        return forward(self, *args, **kwargs)

    return run_model


def _offsets(seq_idx: Tensor) -> dict[str, Any]:
    """The indexer that picks the top-k keys knows of packing only by offsets into a single row."""
    if len(seq_idx) > 1:
        raise NotImplementedError("this model's indexer cannot keep samples apart in several rows; pack them into one")
    offsets, longest = Sequences.of(seq_idx[0].bincount())
    return {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": longest, "max_length_k": longest}


def _seq_idx(arguments: dict[str, Any]) -> Tensor | None:
    inputs = arguments.get("inputs_embeds") if arguments.get("input_ids") is None else arguments["input_ids"]
    if inputs is None or inputs.shape[1] == 1:
        return None
    (batch, length), mask, positions = inputs.shape[:2], arguments.get("attention_mask"), arguments.get("position_ids")
    if positions is not None and positions.dim() == 3 and len(positions) == 4:  # the text's, then an image's three
        arguments["position_ids"] = positions[0]
    tokens = mask if isinstance(mask, Tensor) and mask.shape == (batch, length) else None
    padded = mask is not None and (tokens is None or tracing() or not tokens.all())
    found = describing(arguments, batch, length, padded)
    starts = sample_starts(*found, batch, length, tokens) if found else None
    return None if starts is None else (starts.cumsum(1, dtype=torch.int32) - 1).expand(batch, -1)


def _listening(forward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(forward)
    def run_layer(self: Any, *args: Any, **kwargs: Any) -> Any:  # checkpointing reruns a layer without its model
        _running.asked_for_us, _running.seq_idx = kwargs.pop(_ASKED, False), kwargs.get("seq_idx")
        try:
            return forward(self, *args, **kwargs)
        finally:
            _running.asked_for_us, _running.seq_idx = False, None

    return run_layer
