"""Products with keys and values that may be quantised. They are decoded a tile at a time, in registers."""

import triton
import triton.language as tl
from torch import Tensor

from .tensors import Place, Tokens, as_tokens, load_column, load_tile


def as_scale(scale: Tensor) -> Tokens:
    """One that all tokens share has no strides for them, and the kernel reads it as a single line."""
    found = as_tokens(scale)
    return found if found.row_stride or found.token_stride else found._replace(row_stride=None, token_stride=None)


@triton.jit
def multiply_keys(q: tl.tensor, k: Tokens, scale: Tokens, at: Place, PRECISION: tl.constexpr) -> tl.tensor:
    """q times the transposed tile. Quantised keys are not rounded to q's dtype, which would show in the LSE."""
    if scale is None:
        products = tl.dot(q, tl.trans(load_tile(k, at)), input_precision=PRECISION)
    elif scale.channels == 1:
        steps = _decode(load_tile(k, at)).to(q.dtype)  # exact
        products = tl.dot(q, tl.trans(steps), input_precision=PRECISION) * _load_scale(scale, at, 1)
    else:
        exact = _decode(load_tile(k, at)) * _load_scale(scale, at, 0)
        rounded = exact.to(q.dtype)
        products = tl.dot(q, tl.trans(rounded), input_precision=PRECISION)
        if q.dtype != tl.float32:
            products = tl.dot(q, tl.trans((exact - rounded.to(tl.float32)).to(q.dtype)), products)
    return products


@triton.jit
def load_values(v: Tokens, scale: Tokens, at: Place) -> tl.tensor:
    tile = load_tile(v, at)
    if scale is not None:
        tile = _decode(tile) * _load_scale(scale, at, 0)
    return tile


@triton.jit
def _load_scale(scale: Tokens, at: Place, KEY_AXIS: tl.constexpr) -> tl.tensor:
    """It broadcasts against a tile. A scale with channels needs a KEY_AXIS of 0."""
    if scale.token_stride is None:
        line = scale.base + at.head.to(tl.int64) * (scale.head_stride >> 4) * scale.unit
        if scale.channels == 1:
            found = tl.load(line)
        else:
            channel = tl.arange(0, scale.padded)
            line += channel.to(tl.int64) * scale.channel_stride
            found = tl.load(line, mask=channel < scale.channels, other=0.0)[None, :]
    elif scale.channels == 1:
        found = tl.expand_dims(load_column(scale, at), 1 - KEY_AXIS)
    else:
        found = load_tile(scale, at)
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
