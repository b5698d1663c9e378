"""Which kernels a call launches, and with what. Nothing here reads a tensor, or copies one that may be large."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.append.backend import Appended
from ..._core.attention.backend import Kernel
from ..._core.attention.request import Gradients, Request, Result
from ..._core.dispatch.backend import Unloadable
from ..._core.dispatch.fields import replaced
from . import tiles, toolchain
from .kernels.append import append, rotary_of, source_of, target_of
from .kernels.backward import Counts, KeyGradients, Operands, bias_gradients, key_gradients, query_gradients
from .kernels.forward import Results, attend, merge
from .kernels.grids import as_grid
from .kernels.scores import Rules, rules_of
from .kernels.sequences import batch_of, count_tiles
from .kernels.stored import as_scale
from .kernels.survey import count_columns, survey
from .kernels.tensors import Tokens, as_table, as_tokens, as_vector, pack, power_of_two, static
from .kernels.walks import Visits
from .script import Script, Scripts
from .tiles import MAX_SPLITS, Tile
from .toolchain import Gpu

MOST_VISITS = 4096  # entries in one program's list, which keeps the lists' memory linear in the tokens
_SURVEYED_CELLS, _SURVEYED_ROWS = 8192, 1024  # in one step


class _Scripted:
    def __init__(self, device: torch.device) -> None:
        self.gpu, self.scripts = toolchain.gpu(device), Scripts(device)

    def run(self, write: Callable[..., Sequence[Tensor]], request: Request, *others: Tensor) -> list[Tensor]:
        try:
            return self.scripts.run(write, request, self.gpu, *others)
        except Unloadable as error:
            toolchain.record_failure(request, str(error))
            raise


class Appender(_Scripted):
    def forward(self, request: Request) -> Appended:
        rotated, lengths = self.run(_append, _apart_from_caches(request))
        return Appended(None if request.new.rotary_cos is None else rotated, lengths)


class Launcher(_Scripted, Kernel):
    def appends(self, request: Request) -> bool:
        """With scales the core appends first, because it must then flag the values that cannot be stored."""
        return request.storage.k_scale is None and request.storage.v_scale is None

    def forward(self, request: Request) -> Result:
        request = request if request.new.k_new is None else _apart_from_caches(request)
        return Result(*self.run(_forward, _with_flags(request)))

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
        dq, dk, dv, dk_parts, dv_parts, *dbias = self.run(_backward, _with_flags(request), out, lse, dout)
        for whole, parts in (dk, dk_parts), (dv, dv_parts):
            if parts.numel():
                whole.copy_(parts.unflatten(-2, (request.heads_k, -1)).sum(-2))
        return Gradients(dq, dk, dv, *dbias)


def _apart_from_caches(request: Request) -> Request:
    """The new tokens may be a view of a cache, whose slots other programs write."""
    caches = request.k.untyped_storage().data_ptr(), request.v.untyped_storage().data_ptr()
    k, v = request.new.k_new, request.new.v_new
    if k.untyped_storage().data_ptr() in caches or v.untyped_storage().data_ptr() in caches:
        return replaced(request, k_new=k.clone(), v_new=v.clone())
    return request


def _with_flags(request: Request) -> Request:
    """`block_indices` with a flag for each key block on its last axis. Indices that select nothing set a spare one."""
    if (indices := request.mask.block_indices) is None:
        return request
    blocks = -(-request.seqlen_k // request.mask.block_k)
    flags = indices.new_zeros(*indices.shape[:-1], blocks // 16 * 16 + 16, dtype=torch.uint8)
    places = indices.clamp(-1, blocks).long().remainder(blocks + 1)
    return replaced(request, block_indices=flags.scatter_(-1, places, 1))


def _append(script: Script, request: Request, gpu: Gpu) -> Sequence[Tensor]:
    """The rotated queries and the new lengths."""
    q, new, storage, rotary = request.q, request.new, request.storage, rotary_of(request)
    assert request.layout.seqused_k is not None
    rotated = q if rotary is None else script.new(q.shape, q.dtype)
    lengths = script.new((request.batch,), request.layout.seqused_k.dtype)
    tokens = source_of(request, new.k_new, new.cu_seqlens_k_new)
    queries = source_of(request, q, request.layout.cu_seqlens_q)
    programs = max(pack(request.batch), tokens.tiles, 0 if rotary is None else queries.tiles) // pack(1)
    script.launch(
        append, (programs, 1 if rotary is None else 2),
        target_of(new.k_new, request.k, storage.k_scale), target_of(new.v_new, request.v, storage.v_scale), tokens,
        as_tokens(q), as_tokens(rotated), queries, rotary, lengths, batch_of(request), num_warps=4,
    )  # fmt: skip
    return rotated, lengths


def _forward(script: Script, request: Request, gpu: Gpu) -> Sequence[Tensor]:
    if request.new.k_new is not None:
        rotated, lengths = _append(script, request, gpu)
        request = replaced(request, q=rotated, seqused_k=lengths)
    q, storage, least = request.q, request.storage, tiles.least_channels(request, gpu)
    tile, rules = tiles.choose("forward", request, gpu), rules_of(request, gpu.capability > 0)
    programs = request.heads_k * _count_tiles(request, tile, by_keys=False)
    splits = tiles.count_key_splits(request, gpu, tile, programs)
    out, lse = script.new(request.out_shape, q.dtype), script.new(request.lse_shape, torch.float32)
    whole = Results(as_tokens(out, least), _per_row(lse))
    parts = Results(
        as_tokens(_new_parts(script, out.shape, splits), least),
        as_tokens(_new_parts(script, (*q.shape[:-1], 2), splits)),
    )
    script.launch(
        attend, (programs, splits),
        *(None if x is None else as_tokens(_readable(x, gpu), least) for x in (q, request.k, request.v, request.qv)),
        as_scale(storage.k_scale, least), as_scale(storage.v_scale, least), as_table(storage.v_descale),
        as_vector(request.scores.s_aux), whole, parts, batch_of(request), rules,
        _survey(script, request, rules, tile, by_keys=False), *_constants(q, tile, gpu), **_options(tile, gpu),
    )  # fmt: skip
    if splits > 1:
        sizes = map(pack, (request.heads, q.shape[-3], splits))
        script.launch(merge, (lse.numel(), 1), whole, parts, *sizes, MAX_SPLITS, num_warps=8)
    if request.scores.dropout_p and request.options.needs_grad:
        # If that pass cannot be built, now is the time to decline: another backend may not repeat this dropout.
        Script(_backward, (request, gpu, out, lse, out))
    return out, lse


def _backward(script: Script, request: Request, gpu: Gpu, out: Tensor, lse: Tensor, dout: Tensor) -> Sequence[Tensor]:
    q, k, v, least = request.q, request.k, request.v, tiles.least_channels(request, gpu)
    batch, rules = batch_of(request), rules_of(request, gpu.capability > 0)
    by_rows, by_keys = tiles.choose("dq", request, gpu), tiles.choose("dkv", request, gpu)
    blocks = q.shape[:-1].numel() // request.heads_k // by_keys.rows + request.batch
    notes = script.new((2 if rules.bias is None else 3, request.heads_k, blocks, by_keys.rows), torch.float32)
    operands = Operands._make(
        [*(as_tokens(x, least) for x in (q, k, v, dout)), notes, pack(blocks), static(by_keys.rows)]
    )

    results = [script.new(x.shape, x.dtype) for x in (q, k, v)]
    script.launch(
        query_gradients, (request.heads_k * _count_tiles(request, by_rows, by_keys=False), 1),
        operands, as_tokens(out, least), _per_row(lse), as_tokens(results[0], least), batch, rules,
        _survey(script, request, rules, by_rows, by_keys=False), *_constants(q, by_rows, gpu), **_options(by_rows, gpu),
    )  # fmt: skip

    programs = request.heads_k * _count_tiles(request, by_keys, by_keys=True)
    splits = tiles.count_row_splits(request, gpu, programs)
    results += [_new_parts(script, x.shape, splits) for x in (k, v)]
    _, dk, dv, dk_parts, dv_parts = (as_tokens(x, least) for x in results)
    script.launch(
        key_gradients, (programs, splits), operands, KeyGradients(dk, dv), KeyGradients(dk_parts, dv_parts), batch,
        rules, _survey(script, request, rules, by_keys, by_keys=True), *_constants(q, by_keys, gpu),
        **_options(by_keys, gpu),
    )  # fmt: skip

    if request.options.needs_bias_grad and (bias := request.scores.attn_bias) is not None:
        tile, dbias = by_rows._replace(rows=min(by_rows.rows, 64), stages=1), script.new(bias.shape, bias.dtype)
        sizes, steps = (1,) * (4 - bias.dim()) + bias.shape, (1, 1, tile.rows, tile.keys)
        totals = request.batch, request.heads, request.seqlen_q, request.seqlen_k
        own = [-(-size // step) for size, step in zip(sizes, steps, strict=True)]
        summed = [-(-total // step) if size == 1 else 1 for size, total, step in zip(sizes, totals, steps, strict=True)]
        script.launch(
            bias_gradients, (torch.Size(own).numel(), 1), operands, as_grid(dbias, request), Counts(*map(pack, own)),
            Counts(*map(pack, summed)), batch, rules, *_constants(q, tile, gpu), **_options(tile, gpu),
        )  # fmt: skip
        results.append(dbias)
    return results


def _survey(script: Script, request: Request, rules: Rules, tile: Tile, by_keys: bool) -> Visits | None:
    """Lists the tiles to visit, where tensors decide that. One list serves all heads if they share those tensors."""
    if rules.bias is not None and rules.bias.head_stride:  # reading it twice would cost more than it is likely to save
        rules = rules._replace(bias=None)
    grids = [grid for grid in (rules.bias, rules.dense, rules.blocks, rules.ranges) if grid is not None]
    if not grids:
        return None
    heads = request.heads_k if any(grid.head_stride for grid in grids) else 1
    lines = request.seqlen_q * (request.heads // request.heads_k) if by_keys else request.seqlen_k
    visited = -(-lines // (tile.rows if by_keys else tile.keys))
    span = power_of_two(-(-visited // MOST_VISITS))
    room, programs = -(-visited // span), _count_tiles(request, tile, by_keys)
    visits = Visits(as_table(script.new((heads, programs, 2 + room), torch.int16)[..., 0]), pack(room), static(span))

    rows, keys = (tile.rows * span, tile.keys) if by_keys else (tile.rows, tile.keys * span)
    columns = max(1 if grid is rules.ranges else count_columns(grid.block_k.value, keys) for grid in grids)
    at_once = max(1, min(_SURVEYED_CELLS // columns, _SURVEYED_ROWS) // rows)
    batch = batch_of(request)._replace(heads_k=pack(heads))
    script.launch(survey, (heads * programs, 1), batch, rules, visits, by_keys, rows, keys, at_once, num_warps=4)
    return visits


def _count_tiles(request: Request, tile: Tile, by_keys: bool) -> int:
    if by_keys:
        return count_tiles(request, request.capacity, tile.keys, request.layout.cu_seqlens_k is not None)
    rows = request.q.shape[-3] * (request.heads // request.heads_k)
    return count_tiles(request, rows, tile.rows, request.layout.cu_seqlens_q is not None)


def _new_parts(script: Script, shape: Sequence[int], splits: int) -> Tensor:
    """Without splits they are empty. They are passed all the same, so that one compiled kernel serves both."""
    *tokens, heads, channels = shape
    return script.new((*tokens, heads * splits if splits > 1 else 0, channels), torch.float32)


def _readable(stored: Tensor, gpu: Gpu) -> Tensor:
    """Before sm_89 Triton refuses this fp8 format, so the kernels decode its bytes."""
    return stored.view(torch.uint8) if stored.dtype == torch.float8_e4m3fn and gpu.capability < 89 else stored


def _per_row(x: Tensor) -> Tokens:
    """From the LSE's layout, (..., head, token)."""
    return as_tokens(x.mT.unsqueeze(-1))


def _constants(q: Tensor, tile: Tile, gpu: Gpu) -> tuple[int, int, str]:
    """Three TF32 products are about as exact as one in fp32, and run on NVIDIA's tensor cores."""
    return tile.rows, tile.keys, "tf32x3" if q.dtype == torch.float32 and gpu.capability else "ieee"


def _options(tile: Tile, gpu: Gpu) -> dict[str, Any]:
    return {"num_warps": tile.threads // gpu.warp_size, "num_stages": tile.stages}
