"""A cache for `generate` that grows in place, and may be quantised."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache

from ..._core.append.op import APPEND
from ..._core.attention.arguments import cache_layout, make_request
from ..._core.attention.parts import NewTokens
from ..._core.attention.quantization import indexable
from ...quantization import dequantize_kv, quantize_kv
from .attention import Stored
from .deferred import Deferred

_FORMATS = None, "int8", "fp8", "int4"
_SPARE = 256  # the least room for new tokens, and how many a sliding layer keeps beyond its window for `crop`


class KVCache(DynamicCache):
    """Pass it to `generate` as the cache. `quantize` is "int8", "fp8" or "int4"."""

    def __new__(cls, config: Any = None, quantize: str | None = None) -> Any:
        if not getattr(config, "is_encoder_decoder", False):
            return super().__new__(cls)
        (decoder := super().__new__(cls)).__init__(config, quantize)  # type: ignore[misc]
        return EncoderDecoderCache(decoder, DynamicCache(config=config))  # the encoder's keys never grow

    def __init__(self, config: Any, quantize: str | None = None) -> None:
        if quantize not in _FORMATS:
            raise ValueError(f"quantize is {quantize!r}; it must be one of {', '.join(map(repr, _FORMATS))}")
        if not hasattr(config, "get_text_config"):
            raise TypeError(f"config is a {type(config).__name__}; it must be the model's config")
        super().__init__(config=config)
        # Other kinds of layer, such as those of linear attention, stay as transformers makes them.
        self.layers[:] = [
            _Layer(quantize, getattr(layer, "sliding_window", None))
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
            else layer
            for layer in self.layers
        ]
        if quantize and not any(isinstance(layer, _Layer) for layer in self.layers):
            raise NotImplementedError(
                f"{config.model_type} has no plain keys and values to quantize; use quantize=None"
            )


class _Layer(DynamicLayer):
    """The first `held` slots of each buffer are the latest tokens. A buffer is (batch, heads, slots, channels)."""

    def __init__(self, quantize: str | None, window: int | None) -> None:
        self.quantize, self.sliding_window, self.is_sliding = quantize, window, window is not None
        self.reset()

    def reset(self) -> None:
        self.buffers: list[Tensor] = []  # keys and values, and then their scales
        self.held = self.cumulative_length = 0
        self.is_initialized = False

    def lazy_initialization(self, key_states: Tensor, *_: Any) -> None:
        self.dtype, self.device = key_states.dtype, key_states.device

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        earlier, batch, count = self._visible(), key_states.shape[0], key_states.shape[2]
        if not self.is_initialized:
            self.lazy_initialization(key_states)
            self.buffers, self.is_initialized = [x[:, :, :0] for x in (key_states, value_states)], True
            if self.quantize:
                stored, scales = zip(*(quantize_kv(x, self.quantize) for x in self.buffers), strict=True)
                self.buffers = [*stored, *scales]
            self.dtypes = key_states.dtype, value_states.dtype
        first = self.buffers[0]
        if batch != first.shape[0]:
            raise ValueError(f"the cache holds {len(first)} sequences, and the model gave it {batch}")
        frozen = first.requires_grad or (first.is_inference() and not torch.is_inference_mode_enabled())
        if self.held + count > first.shape[2] or frozen:
            self._make_room(count)
        self._write(key_states, value_states)
        self.held += count
        self.cumulative_length += count
        if not earlier:  # a prompt attends to its own keys before they are rounded
            return key_states, value_states
        return self._read(0, earlier + count), self._read(1, earlier + count)

    @property
    def keys(self) -> Tensor | None:  # type: ignore[override]
        return self._read(0, self._visible()) if self.buffers else None

    @property
    def values(self) -> Tensor | None:  # type: ignore[override]
        return self._read(1, self._visible()) if self.buffers else None

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def get_mask_sizes(self, queries: Any) -> tuple[int, int]:
        count = len(queries) if isinstance(queries, Tensor) else queries  # transformers 4 gives their positions
        return self._visible() + count, self.cumulative_length - self._visible()

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    get_max_cache_shape = get_max_length

    def crop(self, tokens: int) -> None:
        """Removes the last `-tokens`. In transformers 4, a number that is not negative is how many to keep."""
        keeps = tokens > 0 or (tokens == 0 and not hasattr(DynamicLayer, "is_croppable"))
        count = min(max(self.cumulative_length - tokens, 0) if keeps else -tokens, self.cumulative_length)
        if self.held - count < min(self.cumulative_length - count, (self.sliding_window or 1) - 1):
            raise ValueError(f"cannot crop {count} tokens, since a sliding layer has dropped the keys before them")
        self.held -= count
        self.cumulative_length -= count

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Only the beams that change are copied."""
        if self.buffers and len(beam_idx) != len(self.buffers[0]):
            return self.batch_select_indices(beam_idx)
        rows = (beam_idx != torch.arange(len(beam_idx), device=beam_idx.device)).nonzero()[:, 0]
        for buffer in self.buffers:
            tokens = indexable(buffer)[:, :, : self.held]
            tokens[rows.to(buffer.device)] = tokens[beam_idx[rows].to(buffer.device)]
        return None

    def batch_select_indices(self, indices: Tensor) -> None:
        self.buffers = [indexable(x)[:, :, : self.held][indices].view(x.dtype) for x in self.buffers]

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.buffers:
            self.batch_select_indices(torch.arange(len(self.buffers[0])).repeat_interleave(repeats))

    def _visible(self) -> int:
        """How many of the tokens the next one can see."""
        return self.held if self.sliding_window is None else min(self.held, self.sliding_window - 1)

    def _make_room(self, count: int) -> None:
        """Twice what is needed, so that this is rare. On a CPU, room that is never written takes no memory."""
        kept = min(self.held, self._visible() + _SPARE)
        for place, old in enumerate(self.buffers):
            self.buffers[place] = old.new_empty(*old.shape[:2], 2 * (kept + count) + _SPARE, old.shape[3])
            self.buffers[place][:, :, :kept] = old[:, :, self.held - kept : self.held]
        self.held = kept

    def _write(self, keys: Tensor, values: Tensor) -> None:
        if self.quantize is None:
            slots = ..., slice(self.held, self.held + keys.shape[2]), slice(None)
            self.buffers[0][slots], self.buffers[1][slots] = keys, values
            return
        if (rotation := self._rotation(keys.shape[-1], keys.device)) is not None:
            keys = keys.float() @ rotation
        k, v = ((x if x.dtype == values.dtype else x.to(values.dtype)).transpose(1, 2) for x in (keys, values))
        k_cache, v_cache, k_scale, v_scale = (x.transpose(1, 2) for x in self.buffers)
        layout = cache_layout(k, self.held, None, None, None)
        # An append is checked as a whole call of attention, in which the keys stand in for the queries.
        APPEND.run(
            make_request(k, k_cache, v_cache, k_scale=k_scale, v_scale=v_scale, layout=layout, new=NewTokens(k, v))
        )

    def _read(self, part: int, count: int) -> Tensor:
        """The last keys (part 0) or values (part 1)."""
        stored = self.buffers[part].narrow(2, self.held - count, count)
        if self.quantize is None:
            return stored
        scale = self.buffers[2 + part].narrow(2, self.held - count, count)
        channels, dtype = stored.shape[3] * (8 if self.quantize == "int4" else 1), self.dtypes[part]
        rotation = None if part else self._rotation(channels, stored.device)

        def dequantize() -> Tensor:
            values = dequantize_kv(stored, scale)
            return (values if rotation is None else values @ rotation.t()).to(dtype)

        source = Stored(stored.transpose(1, 2), {f"{'kv'[part]}_scale": scale.transpose(1, 2)}, rotation)
        return Deferred.of(source, dequantize, (*stored.shape[:3], channels), dtype, stored.device)

    def _rotation(self, channels: int, device: torch.device) -> Tensor | None:
        """A few channels of the keys are far larger than the rest, and would leave those none of int4's levels."""
        return _hadamard(channels, device) if self.quantize == "int4" else None


@cache
@torch.inference_mode(False)
def _hadamard(size: int, device: torch.device) -> Tensor:
    """Orthogonal, so the scores stay the same if the queries are rotated too."""
    if size % 2:
        return torch.eye(size, dtype=torch.float32, device=device)
    half = _hadamard(size // 2, device) * 0.5**0.5
    return torch.cat([torch.cat([half, half], 1), torch.cat([half, -half], 1)])
