"""The tile sizes. A table takes the place of autotuning, which would stall the first call of every shape."""

import math
from typing import Literal, NamedTuple

from ..._core.attention.request import AnyCall
from ..._core.dispatch.fields import Shaped
from .toolchain import Gpu

Pass = Literal["forward", "decode", "dq", "dkv"]

WIDTHS = (128, 256, 512, 1024)  # bytes in one head of one token
MAX_SPLITS = 64
_MAX_DECODE_ROWS = 64
_MIN_KEYS_PER_SPLIT = 256
_MIN_ROWS_PER_SPLIT = 512


class Tile(NamedTuple):
    rows: int
    keys: int
    threads: int
    stages: int  # of the pipeline that loads the next tiles during the arithmetic


# By the KiB of shared memory that a thread block may use, then by pass, with one tile for each of WIDTHS.
_TILES: dict[int, dict[Pass, tuple[tuple[int, int, int, int], ...]]] = {
    227: {
        "forward": ((128, 64, 128, 3), (128, 64, 256, 3), (128, 32, 256, 2), (32, 32, 256, 2)),
        "decode": ((16, 64, 128, 3), (16, 64, 128, 3), (16, 32, 128, 3), (16, 32, 128, 2)),
        "dq": ((128, 64, 256, 3), (128, 64, 256, 3), (128, 32, 256, 2), (16, 16, 128, 2)),
        "dkv": ((64, 128, 256, 3), (64, 128, 256, 3), (32, 64, 256, 2), (16, 16, 256, 2)),
    },
    163: {
        "forward": ((128, 64, 128, 3), (128, 64, 256, 3), (128, 32, 256, 2), (32, 32, 256, 2)),
        "decode": ((16, 64, 128, 3), (16, 64, 128, 3), (16, 32, 128, 3), (16, 32, 128, 2)),
        "dq": ((128, 64, 256, 3), (128, 32, 256, 3), (64, 32, 128, 2), (16, 16, 128, 2)),
        "dkv": ((64, 128, 256, 3), (32, 128, 256, 3), (32, 32, 256, 2), (16, 16, 256, 2)),
    },
    99: {
        "forward": ((128, 64, 128, 3), (128, 32, 256, 3), (64, 32, 128, 2), (16, 16, 128, 2)),
        "decode": ((16, 64, 128, 3), (16, 64, 128, 2), (16, 32, 128, 2), (16, 16, 128, 2)),
        "dq": ((64, 64, 128, 3), (64, 32, 128, 3), (32, 32, 128, 2), (16, 16, 128, 1)),
        "dkv": ((32, 64, 128, 3), (32, 64, 128, 2), (32, 32, 256, 1), (16, 16, 256, 1)),
    },
    64: {
        "forward": ((128, 64, 256, 1), (128, 32, 256, 1), (64, 32, 256, 1), (16, 16, 256, 1)),
        "decode": ((16, 64, 256, 1), (16, 64, 256, 1), (16, 32, 256, 1), (16, 16, 256, 1)),
        "dq": ((64, 32, 256, 1), (64, 32, 256, 1), (32, 16, 256, 1), (16, 16, 256, 1)),
        "dkv": ((32, 64, 256, 1), (16, 64, 256, 1), (16, 32, 256, 1), (16, 16, 256, 1)),
    },
}


def shared_kib(gpu: Gpu) -> int:
    """The table to use. Data-centre Blackwell has room for the largest, but not in its tensor memory."""
    return {90: 227, 87: 163, 80: 163, 0: 64}.get(gpu.capability, 99)


def width(call: AnyCall) -> int:
    return max(call.head_dim, call.head_dim_v) * call.q.dtype.itemsize


def least_channels(call: AnyCall, gpu: Gpu) -> int:
    """Of any tile. On Hopper, ptxas 12.8 miscompiles a narrow V beside wider keys, and Triton 3.6 and 3.7 bring it."""
    return 64 if gpu.capability == 90 and max(call.head_dim, call.head_dim_v) > 32 else 16


def choose(name: Pass, call: AnyCall, gpu: Gpu) -> Tile:
    mask, storage, bias = call.mask, call.storage, call.scores.attn_bias
    if name == "forward" and call.seqlen_q * _group(call) <= _MAX_DECODE_ROWS:
        name = "decode"
    # A tile visits the blocks that any of its tokens chose, so it should have few tokens. Tiny blocks are everywhere.
    if name != "dkv" and mask.block_indices is not None and mask.block_k >= 16:
        name = "decode"
    # A second query takes room, and so do the halves into which an fp32 product splits its operands.
    column = sum(width(call) > limit for limit in WIDTHS) + (call.qv is not None or call.q.dtype.itemsize == 4)
    tile = Tile(*_TILES[shared_kib(gpu)][name][min(column, len(WIDTHS) - 1)])
    if name == "forward" and gpu.arch.startswith("gfx11"):  # its matrix operands take twice the registers
        tile = tile._replace(keys=max(16, tile.keys // 2))
    if _is_per_element(storage.k_scale) or _is_per_element(storage.v_scale):  # several tiles of these would not fit
        return tile._replace(stages=1)
    if name == "dkv" and bias is not None:  # it has no registers to spare
        tile = tile._replace(rows=min(tile.rows, 32))
    if (mask.attn_mask is not None or bias is not None) and gpu.capability != 90:  # their tiles are loaded ahead too
        tile = tile._replace(stages=min(tile.stages, 2))
    return tile._replace(stages=2 * tile.stages - 1) if call.page_size else tile  # half go to the page numbers


def count_key_splits(call: AnyCall, gpu: Gpu, tile: Tile, programs: int) -> int:
    """Into how many parts each tile's keys are cut, to fill the GPU. The caller's `num_splits` is an upper bound."""
    keys, mask = call.seqlen_k, call.mask
    if mask.window_left >= 0 and mask.window_right >= 0:
        keys = min(keys, mask.window_left + mask.window_right + tile.rows)
    # Several small tiles share a processor, and it takes them all to keep memory busy. Pages cost registers.
    room = gpu.processors * (1 if tile.rows > 16 else 2 if call.page_size else 3)
    most = min(-(-keys // _MIN_KEYS_PER_SPLIT), call.options.num_splits or MAX_SPLITS, MAX_SPLITS)
    return max(1, min(room // programs, most))


def count_row_splits(call: AnyCall, gpu: Gpu, programs: int) -> int:
    """The same for the rows that see a tile of keys. Under a causal mask the average program is half the longest."""
    room = gpu.processors * (2 if call.mask.window_right >= 0 else 1)
    return max(1, min(room // programs, call.seqlen_q * _group(call) // _MIN_ROWS_PER_SPLIT, MAX_SPLITS))


def _group(call: AnyCall) -> int:
    return call.heads // call.heads_k


def _is_per_element(scale: Shaped | None) -> bool:
    return scale is not None and math.prod(scale.shape[:-2]) > 1 and scale.shape[-1] > 1
