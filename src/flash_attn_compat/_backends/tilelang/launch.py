"""From a request to kernel launches, and back to its result."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor

from ..._core.attention.backend import Kernel
from ..._core.attention.combine import combine
from ..._core.attention.request import AnyCall, Gradients, Request, Result
from ..common.results import finished, finished_gradients
from ..common.tensors import aligned, widened
from .schedule import Schedule, Tables, choice_of, grain_of, window_of
from .table_kernels import Table
from .tiles import Tile

_ALIGNMENT = 32  # bytes in the widest load
_MOST_SPLITS = 8
_DECODING = 16  # queries in a sequence, at most
_FILLS_A_GPU = 512  # thread blocks


def block_rows(facts: AnyCall) -> int:
    """The rows of one query block."""
    grain = grain_of(facts)
    return min(grain.span, facts.q.shape[-3]) * grain.pack


@dataclass(frozen=True)
class Launcher(Kernel):
    tiles: dict[str, Tile]  # by kernel
    build: Callable[[Tile | Table], Callable[..., None]]

    def forward(self, request: Request) -> Result:
        tile, schedule = self.tiles["forward"], Schedule(request, self._launch)
        q, k, v = _rows(request.q, tile), _tokens(request.k, tile), _tokens(request.v, tile)
        sinks = q.new_full((request.heads,), -torch.inf, dtype=torch.float32)
        splits = _key_splits(request, _grid(request, tile, schedule.query_blocks))
        if splits > 1:
            q = q.repeat(splits, 1)
        elif request.scores.s_aux is not None:
            sinks.copy_(request.scores.s_aux)
            request = request._replace(s_aux=None)
        out, lse = _new_rows(request, q), sinks.new_full((len(q),), -torch.inf)
        self._walk_keys(tile, request, schedule.for_queries(splits), q, k, v, sinks, out, lse)
        if splits > 1:
            out, lse = combine(out.unflatten(0, (splits, -1)), lse.view(splits, -1))
        rows = request.q.shape[:-1]
        return finished(request, out.unflatten(0, rows), lse.view(rows).transpose(-1, -2))

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
        tile, schedule = self.tiles["dq"], Schedule(request, self._launch)
        q, out, dout = (_rows(x, tile) for x in (request.q, out, dout))
        k, v = _tokens(request.k, tile), _tokens(request.v, tile)
        lse = rearrange(lse.where(lse.isfinite(), torch.inf), "... head q -> (... q head)").contiguous()
        dq, notes = _new_rows(request, q), lse.new_empty(*lse.shape, 4)
        self._walk_keys(tile, request, schedule.for_queries(), q, k, v, out, lse, dout, dq, notes)

        # A block that every query chooses would delay the rest, so its rows are split into parts. The wider the pack,
        # the smaller k is beside q, and the more parts there is room for.
        span, block_k, pack = schedule.grain
        splits = max(1, min(_MOST_SPLITS, pack // 2))
        dk, dv = (notes.new_zeros(request.heads // request.heads_k // pack * splits, *k.shape) for _ in "kv")
        for tables in schedule.for_keys():
            for tile in (tile for tile in self.tiles.values() if not tile.walks_keys):
                tiles = -(-block_k // tile.keys)
                grid = tiles * splits * len(tables.blocks) * (request.heads // pack)
                counts = grid, tiles, splits, request.heads, span, pack
                self._launch(tile, q, k, v, dout, notes, dk, dv, *tables, *counts, *_options(request))
        return finished_gradients(request, dq, *(x[0] if len(x) == 1 else x.sum(0) for x in (dk, dv)))

    def _walk_keys(self, tile: Tile, request: Request, batches: Iterable[Tables], *tensors: Tensor) -> None:
        _, block_k, pack = grain_of(request)
        slopes = request.q.new_zeros(request.batch, request.heads, dtype=torch.float32)
        if request.scores.alibi_slopes is not None:
            slopes.copy_(request.scores.alibi_slopes)
        counts = -(-block_rows(request) // tile.rows), pack, block_k, -(-block_k // tile.keys)
        for tables in batches:
            grid = _grid(request, tile, len(tables.blocks))
            self._launch(tile, *tensors, slopes, *tables, grid, *counts, *_options(request))

    def _launch(self, kernel: Tile | Table, first: Tensor, *arguments: Tensor | float) -> None:
        with torch.cuda.device_of(first):  # TileLang's launcher makes its device current, and may leave it so
            self.build(kernel)(first, *arguments)


def _grid(request: Request, tile: Tile, blocks: int) -> int:
    return -(-block_rows(request) // tile.rows) * blocks * (request.heads // grain_of(request).pack)


def _key_splits(request: Request, grid: int) -> int:
    """Decoding a few sequences would leave most of the GPU idle, so each share of the blocks gets a thread block."""
    if request.seqlen_q > _DECODING:
        return 1
    return max(1, min(request.options.num_splits or _FILLS_A_GPU // grid, choice_of(request).shape[-1], _FILLS_A_GPU))


def _options(request: Request) -> tuple[int, int, int, float, float]:
    return (
        *window_of(request),
        int(request.scores.alibi_slopes is not None),
        request.scores.softmax_scale,
        request.scores.softcap,
    )


def _tokens(x: Tensor, tile: Tile) -> Tensor:
    """(tokens, heads, the tile's head size), contiguous and aligned."""
    return aligned(widened(x.detach().flatten(0, -3), tile.head_dim).contiguous(), _ALIGNMENT)


def _rows(x: Tensor, tile: Tile) -> Tensor:
    return _tokens(x, tile).flatten(0, 1)


def _new_rows(request: Request, q: Tensor) -> Tensor:
    """No kernel visits padding tokens, so where there can be any, they start as zeros."""
    return torch.zeros_like(q) if request.has_padding else torch.empty_like(q)
