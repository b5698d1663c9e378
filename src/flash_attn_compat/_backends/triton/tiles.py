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


class Tile(NamedTuple):
    rows: int
    keys: int
    threads: int
    stages: int  # of the pipeline that loads the next tiles during the arithmetic


# By the KiB of shared memory that a thread block may use, then by pass, with one tile for each of WIDTHS.
_TILES: dict[int, dict[Pass, tuple[tuple[int, int, int, int], ...]]] = {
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
    return 163 if gpu.capability in (80, 87, 90) else 99 if gpu.capability else 64


def width(call: AnyCall) -> int:
    return max(call.head_dim, call.head_dim_v) * call.q.dtype.itemsize


def choose(name: Pass, call: AnyCall, gpu: Gpu) -> Tile:
    if name == "forward" and call.seqlen_q * (call.heads // call.heads_k) <= _MAX_DECODE_ROWS:
        name = "decode"
    # A second query takes room, and so do the halves into which an fp32 product splits its operands.
    column = sum(width(call) > limit for limit in WIDTHS) + (call.qv is not None or call.q.dtype.itemsize == 4)
    tile = Tile(*_TILES[shared_kib(gpu)][name][min(column, len(WIDTHS) - 1)])
    if name == "forward" and gpu.arch.startswith("gfx11"):  # its matrix operands take twice the registers
        tile = tile._replace(keys=max(16, tile.keys // 2))
    if _is_per_element(call.storage.k_scale) or _is_per_element(
        call.storage.v_scale
    ):  # several tiles of these would not fit
        return tile._replace(stages=1)
    return tile._replace(stages=2 * tile.stages - 1) if call.page_size else tile  # half go to the page numbers


def _is_per_element(scale: Shaped | None) -> bool:
    return scale is not None and math.prod(scale.shape[:-2]) > 1 and scale.shape[-1] > 1


def count_splits(call: AnyCall, gpu: Gpu, tile: Tile, programs: int) -> int:
    """Into how many parts each tile's keys are cut, to fill the GPU. The caller's `num_splits` is an upper bound."""
    keys = call.seqlen_k
    if call.mask.window_left >= 0 and call.mask.window_right >= 0:
        keys = min(keys, call.mask.window_left + call.mask.window_right + tile.rows)
    # Several small tiles share a processor, and it takes them all to keep memory busy.
    room = gpu.processors * (4 if tile.rows == 16 else 1)
    return max(
        1, min(room // programs, -(-keys // _MIN_KEYS_PER_SPLIT), call.options.num_splits or MAX_SPLITS, MAX_SPLITS)
    )
