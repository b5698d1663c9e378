"""Products with keys and values that may be quantised. They are decoded a tile at a time, in registers."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .tensors import Place, Tokens, as_tokens, load_column, load_tile, static


class Scale(NamedTuple):
    tokens: Any
    is_shared: tl.constexpr  # by all tokens, so that it is read as a single line


def as_scale(scale: Tensor | None, least: int = 16) -> Scale | None:
    if scale is None:
        return None
    tokens = as_tokens(scale, least)
    return Scale(tokens, static(not tokens.row_stride and not tokens.token_stride))


@triton.jit
def multiply_keys(q: tl.tensor, k: Tokens, scale: Scale, at: Place, PRECISION: tl.constexpr) -> tl.tensor:
    """q times the transposed tile. Quantised keys are not rounded to q's dtype, which would show in the LSE."""
    if scale is None:
        products = tl.dot(q, tl.trans(load_tile(k, at)), input_precision=PRECISION)
    elif scale.tokens.channels == 1:
        steps = _decode(load_tile(k, at)).to(q.dtype)  # exact
        products = tl.dot(q, tl.trans(steps), input_precision=PRECISION)
        products *= _load_scale(scale.tokens, scale.is_shared, at, 1)
    else:
        exact = _decode(load_tile(k, at)) * _load_scale(scale.tokens, scale.is_shared, at, 0)
        rounded = exact.to(q.dtype)
        products = tl.dot(q, tl.trans(rounded), input_precision=PRECISION)
        if q.dtype != tl.float32:
            products = tl.dot(q, tl.trans((exact - rounded.to(tl.float32)).to(q.dtype)), products)
    return products


@triton.jit
def load_values(v: Tokens, scale: Scale, at: Place) -> tl.tensor:
    tile = load_tile(v, at)
    if scale is not None:
        tile = _decode(tile) * _load_scale(scale.tokens, scale.is_shared, at, 0)
    return tile


@triton.jit
def _load_scale(x: Tokens, SHARED: tl.constexpr, at: Place, KEY_AXIS: tl.constexpr) -> tl.tensor:
    """It broadcasts against a tile. A scale with channels needs a KEY_AXIS of 0."""
    if SHARED:
        line = x.base + at.head.to(tl.int64) * (x.head_stride >> 4) * x.unit
        if x.channels == 1:
            found = tl.load(line)
        else:
            channel = tl.arange(0, x.padded).to(tl.int64)
            found = tl.load(line + channel * x.channel_stride, mask=channel < x.channels, other=0.0)[None, :]
    elif x.channels == 1:
        found = tl.expand_dims(load_column(x, at), 1 - KEY_AXIS)
    else:
        found = load_tile(x, at)
    return found.to(tl.float32)


@triton.jit
def _decode(stored: tl.tensor) -> tl.tensor:
    """To fp32, without the scale."""
    if stored.dtype == tl.int32:
        # Move each nibble to the top of its word; shifting it back down extends the sign.
        nibbles = stored[:, :, None] << (28 - 4 * tl.arange(0, 8))[None, None, :] >> 28
        steps = tl.reshape(nibbles, (stored.shape[0], stored.shape[1] * 8)).to(tl.float32)
    elif stored.dtype == tl.uint8:
        # fp8 on a GPU that cannot convert it. Moved into an fp16, its bits give the value over 256.
        bits = stored.to(tl.uint16)
        half = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True)
        steps = tl.where((bits & 0x7F) == 0x7F, float("nan"), half.to(tl.float32) * 256)
    else:
        steps = stored.to(tl.float32)
    return steps
