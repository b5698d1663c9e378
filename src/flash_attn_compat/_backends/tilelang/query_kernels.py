# The annotations of a kernel are TileLang expressions, which mypy cannot resolve.
# mypy: disable-error-code="name-defined"
"""The kernels that hold a tile of rows and walk over its chosen key blocks: the forward pass, and dq.

A row is one head of one query. A thread block takes rows of one query block, across `pack` heads that share both
their keys and their choice of blocks. `T` is TileLang's language, passed in so that the same source builds for any
target. The tables are described in schedule.py, and q is flattened to its rows.

No index or condition holds a quotient of run-time values: TileLang widens those to 64 bits, and its prover takes
minutes over them. They are stored first (`alloc_var`, `places`), because it does not look into stored values.
"""

import math
from dataclasses import dataclass
from typing import Any, no_type_check

from .pipeline import arrive, fetching
from .tiles import Tile

LOG2_E = math.log2(math.e)  # scores are kept in base 2
_FLOOR = -1e30  # the running maximum of a row that has seen no key: finite, so that no inf - inf arises


@dataclass
class _Place:
    """Where a thread block works. The fields are run-time values."""

    first: Any  # of its entries in Chosen
    kv_head: Any
    rows: Any  # in use
    places: Any  # (rows, 2): where each lies in q, and its head
    lowest: Any  # of the rows' diagonals
    highest: Any
    end: Any  # no key from here on is visible
    steps: Any


@no_type_check
def query_kernel(T: Any, tile: Tile, dtype: str) -> Any:
    rows, keys, dim = tile.rows, tile.keys, tile.head_dim
    all_rows, total_k, heads, heads_k = map(T.dynamic, ("all_rows", "total_k", "heads", "heads_k"))
    batch, blocks, choosers, entries = map(T.dynamic, ("batch", "blocks", "choosers", "entries"))
    by_rows = T.GemmWarpPolicy.FullRow
    div, mod = T.truncdiv, T.truncmod  # nothing negative is divided

    @T.macro
    def locate(index, Blocks, Ranges, Slopes, tiles, pack, per_block, diagonal, slope):
        # Late queries have the most keys under a causal mask, so they start first.
        block = T.alloc_var("int32", init=blocks - 1 - mod(div(index, tiles), blocks))
        first_row = T.alloc_var("int32", init=mod(index, tiles) * rows)
        first_head = T.alloc_var("int32", init=div(div(index, tiles), blocks) * pack)
        kv_head = T.alloc_var("int32", init=div(first_head, div(heads, heads_k)))
        chooser = T.alloc_var("int32", init=div(first_head, div(heads, choosers)))
        used = T.alloc_var("int32", init=Blocks[block, 1] * pack - first_row)
        lowest = T.alloc_var("int32", init=Blocks[block, 2] + div(first_row, pack))
        highest = T.alloc_var("int32", init=Blocks[block, 2] + div(first_row + rows - 1, pack))
        end = T.alloc_var("int32", init=Blocks[block, 3])
        sequence = T.alloc_var("int32", init=Blocks[block, 4])
        first = T.alloc_var("int32", init=Ranges[block, chooser, 0])
        steps = T.alloc_var("int32", init=T.if_then_else(used > 0, (Ranges[block, chooser, 1] - first) * per_block, 0))
        places = T.alloc_shared((rows, 2), "int32")
        for i in T.Parallel(rows):
            places[i, 1] = first_head + mod(first_row + i, pack)
            places[i, 0] = (Blocks[block, 0] + div(first_row + i, pack)) * heads + places[i, 1]
        T.sync_threads()
        for i in T.Parallel(rows):
            diagonal[i] = Blocks[block, 2] + div(first_row + i, pack)
            slope[i] = Slopes[sequence, places[i, 1]] * LOG2_E
        return _Place(first, kv_head, used, places, lowest, highest, end, steps)

    @T.macro
    def fetch_rows(at, X, x):
        for i, d in fetching(T, rows, dim):
            x[i, d] = T.if_then_else(i < at.rows, X[at.places[i, 0], d], 0)

    @T.macro
    def store_rows(at, values, staging, X):
        arrive(T)  # with no steps, the queries are still on their way into `staging`
        T.copy(values, staging)
        T.sync_threads()
        for i, d in T.Parallel(rows, dim):
            if i < at.rows:
                X[at.places[i, 0], d] = staging[i, d]

    @T.macro
    def fetch_keys(at, walk, step, K, V, k, v, position, count):
        """Start a step's copies. Sets the position of its first key in the sequence, and how many keys it has."""
        Chosen, block_k, per_block = walk
        if step < at.steps:
            entry = T.alloc_var("int32", init=at.first + div(step, per_block))
            offset = T.alloc_var("int32", init=mod(step, per_block) * keys)
            position[0] = Chosen[entry, 0] + offset
            slot = T.alloc_var("int32", init=Chosen[entry, 1] + offset)
            count[0] = T.min(block_k - offset, at.end - position[0])
            # Zeros, because the slots beyond may hold NaN.
            for j, d in fetching(T, keys, dim):
                k[step % 2, j, d] = T.if_then_else(j < count[0], K[slot + j, at.kv_head, d], 0)
            for j, d in fetching(T, keys, dim):
                v[step % 2, j, d] = T.if_then_else(j < count[0], V[slot + j, at.kv_head, d], 0)

    @T.macro
    def bias_and_mask(at, position, count, left, right, alibi, diagonal, slope, scores):
        if alibi != 0:
            for i, j in T.Parallel(rows, keys):
                scores[i, j] -= slope[i] * T.abs(T.cast(diagonal[i] - position - j, "float32"))
        if count < keys or position + keys - 1 > at.lowest + right or position < at.highest - left:
            for i, j in T.Parallel(rows, keys):
                scores[i, j] = T.if_then_else(
                    j < count and position + j >= diagonal[i] - left and position + j <= diagonal[i] + right,
                    scores[i, j],
                    -T.infinity("float32"),
                )

    def sparse_forward(
        Q: T.Tensor((all_rows, dim), dtype),
        K: T.Tensor((total_k, heads_k, dim), dtype),
        V: T.Tensor((total_k, heads_k, dim), dtype),
        Sinks: T.Tensor((heads,), "float32"),
        Out: T.Tensor((all_rows, dim), dtype),
        Lse: T.Tensor((all_rows,), "float32"),
        Slopes: T.Tensor((batch, heads), "float32"),
        Blocks: T.Tensor((blocks, 5), "int32"),
        Ranges: T.Tensor((blocks, choosers, 2), "int32"),
        Chosen: T.Tensor((entries, 2), "int32"),
        grid: T.int32,
        tiles: T.int32,
        pack: T.int32,
        block_k: T.int32,
        per_block: T.int32,
        left: T.int32,
        right: T.int32,
        alibi: T.int32,
        scale: T.float32,
        softcap: T.float32,
    ):
        with T.Kernel(grid, threads=tile.threads) as index:
            q = T.alloc_shared((rows, dim), dtype)
            k = T.alloc_shared((2, keys, dim), dtype)
            v = T.alloc_shared((2, keys, dim), dtype)
            scores = T.alloc_fragment((rows, keys), "float32")
            weights = T.alloc_fragment((rows, keys), dtype)
            out = T.alloc_fragment((rows, dim), "float32")
            diagonal = T.alloc_fragment((rows,), "int32")
            slope = T.alloc_fragment((rows,), "float32")
            top = T.alloc_fragment((rows,), "float32")
            rescale = T.alloc_fragment((rows,), "float32")
            total = T.alloc_fragment((rows,), "float32")
            part = T.alloc_fragment((rows,), "float32")
            next_position = T.alloc_local((1,), "int32")
            next_count = T.alloc_local((1,), "int32")

            at = locate(index, Blocks, Ranges, Slopes, tiles, pack, per_block, diagonal, slope)
            fetch_rows(at, Q, q)
            T.clear(out)
            for i in T.Parallel(rows):
                sink = Sinks[at.places[i, 1]] * LOG2_E
                top[i] = T.max(sink, _FLOOR)
                total[i] = T.exp2(sink - top[i])

            walk = (Chosen, block_k, per_block)
            fetch_keys(at, walk, 0, K, V, k, v, next_position, next_count)
            for step in T.serial(at.steps):
                position = T.alloc_var("int32", init=next_position[0])
                count = T.alloc_var("int32", init=next_count[0])
                arrive(T)
                fetch_keys(at, walk, step + 1, K, V, k, v, next_position, next_count)
                T.gemm(q, k[step % 2, :, :], scores, transpose_B=True, clear_accum=True, policy=by_rows)
                if softcap > 0:
                    for i, j in T.Parallel(rows, keys):
                        scores[i, j] = T.tanh(scores[i, j] * (scale / softcap))
                for i, j in T.Parallel(rows, keys):
                    scores[i, j] *= T.if_then_else(softcap > 0, softcap, scale) * LOG2_E
                bias_and_mask(at, position, count, left, right, alibi, diagonal, slope, scores)

                T.reduce_max(scores, part, dim=1)
                for i in T.Parallel(rows):
                    rescale[i] = T.exp2(top[i] - T.max(top[i], part[i]))
                    top[i] = T.max(top[i], part[i])
                for i, j in T.Parallel(rows, keys):
                    scores[i, j] = T.exp2(scores[i, j] - top[i])
                T.reduce_sum(scores, part, dim=1)
                for i in T.Parallel(rows):
                    total[i] = total[i] * rescale[i] + part[i]
                for i, d in T.Parallel(rows, dim):
                    out[i, d] *= rescale[i]
                T.copy(scores, weights)
                T.gemm(weights, v[step % 2, :, :], out, policy=by_rows)

            for i in T.Parallel(rows):
                rescale[i] = T.if_then_else(total[i] > 0, 1 / total[i], 0)
                if i < at.rows:
                    Lse[at.places[i, 0]] = (top[i] + T.log2(total[i])) / LOG2_E
            for i, d in T.Parallel(rows, dim):
                out[i, d] *= rescale[i]
            store_rows(at, out, q, Out)

    def sparse_dq(
        Q: T.Tensor((all_rows, dim), dtype),
        K: T.Tensor((total_k, heads_k, dim), dtype),
        V: T.Tensor((total_k, heads_k, dim), dtype),
        Out: T.Tensor((all_rows, dim), dtype),
        Lse: T.Tensor((all_rows,), "float32"),  # +inf where a row sees no key
        DOut: T.Tensor((all_rows, dim), dtype),
        DQ: T.Tensor((all_rows, dim), dtype),
        Notes: T.Tensor((all_rows, 4), "float32"),  # for the key kernel: lse, out . dout, diagonal, slope
        Slopes: T.Tensor((batch, heads), "float32"),
        Blocks: T.Tensor((blocks, 5), "int32"),
        Ranges: T.Tensor((blocks, choosers, 2), "int32"),
        Chosen: T.Tensor((entries, 2), "int32"),
        grid: T.int32,
        tiles: T.int32,
        pack: T.int32,
        block_k: T.int32,
        per_block: T.int32,
        left: T.int32,
        right: T.int32,
        alibi: T.int32,
        scale: T.float32,
        softcap: T.float32,
    ):
        with T.Kernel(grid, threads=tile.threads) as index:
            q = T.alloc_shared((rows, dim), dtype)
            dout = T.alloc_shared((rows, dim), dtype)
            k = T.alloc_shared((2, keys, dim), dtype)
            v = T.alloc_shared((2, keys, dim), dtype)
            scores = T.alloc_fragment((rows, keys), "float32")
            dweights = T.alloc_fragment((rows, keys), "float32")
            dscores = T.alloc_fragment((rows, keys), dtype)
            dq = T.alloc_fragment((rows, dim), "float32")
            diagonal = T.alloc_fragment((rows,), "int32")
            slope = T.alloc_fragment((rows,), "float32")
            lse = T.alloc_fragment((rows,), "float32")
            delta = T.alloc_fragment((rows,), "float32")
            next_position = T.alloc_local((1,), "int32")
            next_count = T.alloc_local((1,), "int32")

            at = locate(index, Blocks, Ranges, Slopes, tiles, pack, per_block, diagonal, slope)
            fetch_rows(at, Out, q)
            fetch_rows(at, DOut, dout)
            arrive(T)
            for i, d in T.Parallel(rows, dim):
                dq[i, d] = T.cast(q[i, d], "float32") * T.cast(dout[i, d], "float32")
            T.reduce_sum(dq, delta, dim=1)
            T.clear(dq)
            T.sync_threads()
            fetch_rows(at, Q, q)
            for i in T.Parallel(rows):
                lse[i] = T.if_then_else(i < at.rows, Lse[at.places[i, 0]] * LOG2_E, T.infinity("float32"))
            for i in T.Parallel(rows):
                if i < at.rows:
                    Notes[at.places[i, 0], 0] = lse[i]
                    Notes[at.places[i, 0], 1] = delta[i]
                    Notes[at.places[i, 0], 2] = T.cast(diagonal[i], "float32")
                    Notes[at.places[i, 0], 3] = slope[i]

            walk = (Chosen, block_k, per_block)
            fetch_keys(at, walk, 0, K, V, k, v, next_position, next_count)
            for step in T.serial(at.steps):
                position = T.alloc_var("int32", init=next_position[0])
                count = T.alloc_var("int32", init=next_count[0])
                arrive(T)
                fetch_keys(at, walk, step + 1, K, V, k, v, next_position, next_count)
                T.gemm(q, k[step % 2, :, :], scores, transpose_B=True, clear_accum=True, policy=by_rows)
                T.gemm(dout, v[step % 2, :, :], dweights, transpose_B=True, clear_accum=True, policy=by_rows)
                for i, j in T.Parallel(rows, keys):
                    dweights[i, j] -= delta[i]
                if softcap > 0:
                    for i, j in T.Parallel(rows, keys):
                        scores[i, j] = T.tanh(scores[i, j] * (scale / softcap))
                        dweights[i, j] *= 1 - scores[i, j] * scores[i, j]
                for i, j in T.Parallel(rows, keys):
                    scores[i, j] *= T.if_then_else(softcap > 0, softcap, scale) * LOG2_E
                bias_and_mask(at, position, count, left, right, alibi, diagonal, slope, scores)
                for i, j in T.Parallel(rows, keys):
                    dscores[i, j] = T.exp2(scores[i, j] - lse[i]) * dweights[i, j]
                T.gemm(dscores, k[step % 2, :, :], dq, policy=by_rows)

            for i, d in T.Parallel(rows, dim):
                dq[i, d] *= scale
            store_rows(at, dq, q, DQ)

    return T.prim_func(sparse_forward if tile.kernel == "forward" else sparse_dq)
