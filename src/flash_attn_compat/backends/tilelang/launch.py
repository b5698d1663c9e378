"""From a request to kernel launches, and back to its result."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor

from ...core.attention.backend import Kernel
from ...core.attention.request import AnyCall, Gradients, Request, Result
from ...core.checks import MAX_SEQLEN
from ..common.layouts import has_padding
from ..common.results import finished_gradients
from ..common.tensors import aligned, narrowed, widened
from .schedule import Schedule, grain_of
from .tiles import Tile

_ALIGNMENT = 32  # bytes in the widest load
_MOST_SPLITS = 8


def block_rows(facts: AnyCall) -> int:
    """The rows of one query block."""
    grain = grain_of(facts)
    return min(grain.span, facts.q.shape[-3]) * grain.pack


@dataclass(frozen=True)
class Launcher(Kernel):
    tiles: dict[str, Tile]  # by kernel
    build: Callable[[Tile], Callable[..., None]]

    def forward(self, request: Request) -> Result:
        tile = self.tiles["forward"]
        q, k, v = _rows(request.q, tile), _tokens(request.k, tile), _tokens(request.v, tile)
        out = _new_rows(request, q)
        lse = q.new_full(q.shape[:-1], -torch.inf, dtype=torch.float32)
        sinks = lse.new_full((request.heads,), -torch.inf)
        if request.s_aux is not None:
            sinks.copy_(request.s_aux)
        self._walk_keys(tile, Schedule(request), q, k, v, sinks, out, lse)
        lse = rearrange(lse.view(request.q.shape[:-1]), "... q head -> ... head q")
        return Result(narrowed(out, request.head_dim_v, out.dtype).view(request.out_shape), lse.contiguous())

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
        tile, schedule = self.tiles["dq"], Schedule(request)
        q, out, dout = (_rows(x, tile) for x in (request.q, out, dout))
        k, v = _tokens(request.k, tile), _tokens(request.v, tile)
        lse = rearrange(lse.where(lse.isfinite(), torch.inf), "... head q -> (... q head)").contiguous()
        dq, notes = _new_rows(request, q), lse.new_empty(*lse.shape, 4)
        self._walk_keys(tile, schedule, q, k, v, out, lse, dout, dq, notes)

        # A block that every query chooses would hold up the rest, so its rows are shared out. The wider the pack,
        # the smaller k is beside q, and the more parts there is room for.
        span, block_k, pack = schedule.grain
        splits = max(1, min(_MOST_SPLITS, pack // 2))
        dk, dv = (notes.new_zeros(request.heads // request.heads_k // pack * splits, *k.shape) for _ in "kv")
        tables = schedule.for_keys()
        for tile in self.tiles.values():
            if not tile.walks_keys:
                tiles = -(-block_k // tile.keys)
                grid = tiles * splits * len(tables[0]) * (request.heads // pack)
                counts = grid, tiles, splits, request.heads, span, pack
                self.build(tile)(q, k, v, dout, notes, dk, dv, *tables, *counts, *_options(request))
        return finished_gradients(request, dq, *(x[0] if len(x) == 1 else x.sum(0) for x in (dk, dv)))

    def _walk_keys(self, tile: Tile, schedule: Schedule, *tensors: Tensor) -> None:
        request, block_k = schedule.request, schedule.grain.block_k
        slopes = request.q.new_zeros(request.batch, request.heads, dtype=torch.float32)
        if request.alibi_slopes is not None:
            slopes.copy_(request.alibi_slopes)
        tables = schedule.for_queries()
        pack, tiles = schedule.grain.pack, -(-block_rows(request) // tile.rows)
        grid = tiles * len(tables[0]) * (request.heads // pack)
        counts = grid, tiles, pack, block_k, -(-block_k // tile.keys)
        self.build(tile)(*tensors, slopes, *tables, *counts, *_options(request))


def _options(request: Request) -> tuple[int, int, int, float, float]:
    left, right = (MAX_SEQLEN if side < 0 else side for side in (request.window_left, request.window_right))
    return left, right, int(request.alibi_slopes is not None), request.softmax_scale, request.softcap


def _tokens(x: Tensor, tile: Tile) -> Tensor:
    """(tokens, heads, the tile's head size), contiguous and aligned."""
    return aligned(widened(x.detach().flatten(0, -3), tile.head_dim).contiguous(), _ALIGNMENT)


def _rows(x: Tensor, tile: Tile) -> Tensor:
    return _tokens(x, tile).flatten(0, 1)


def _new_rows(request: Request, q: Tensor) -> Tensor:
    """No kernel visits padding tokens, so where there can be any, they start as zeros."""
    return torch.zeros_like(q) if has_padding(request) else torch.empty_like(q)
