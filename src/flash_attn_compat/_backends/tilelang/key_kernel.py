# The annotations of a kernel are TileLang expressions, which mypy cannot resolve.
# mypy: disable-error-code="name-defined"
"""The kernel that holds a tile of keys and walks over the rows that chose its block: dk and dv.

Rows are gathered across queries and heads, so tiles are full whatever the GQA group. Nothing is added atomically:
each share of the rows has its own part of the output, which keeps the gradients deterministic.
"""

from typing import Any, no_type_check

from .pipeline import arrive, fetching
from .query_kernels import LOG2_E
from .tiles import Tile


@no_type_check
def key_kernel(T: Any, tile: Tile, dtype: str) -> Any:
    rows, keys, dim = tile.rows, tile.keys, tile.head_dim
    all_rows, total_k, heads_k = map(T.dynamic, ("all_rows", "total_k", "heads_k"))
    parts, blocks, choosers, readers = map(T.dynamic, ("parts", "blocks", "choosers", "readers"))
    wants_dk, wants_dv = tile.kernel != "dv", tile.kernel != "dk"
    by_keys = T.GemmWarpPolicy.FullRow
    div, mod = T.truncdiv, T.truncmod  # nothing negative is divided

    @T.macro
    def find_rows(Readers, walk, step, entries, places):
        """Where a step's rows lie in q. Those past the end of the walk get -1."""
        origin, first, length, first_head, heads, span, pack = walk
        for i in T.Parallel(rows):
            entries[i] = first + div(step * rows + i, span * pack)
        for i in T.Parallel(rows):
            places[step % 2, i] = T.if_then_else(
                step * rows + i < length,
                (origin + Readers[entries[i]] * span + mod(div(step * rows + i, pack), span)) * heads
                + (first_head + mod(step * rows + i, pack)),
                -1,
            )

    @T.macro
    def gather(places, step, X, x):
        for i, d in fetching(T, rows, x.shape[2]):
            x[step % 2, i, d] = T.if_then_else(places[step % 2, i] >= 0, X[places[step % 2, i], d], 0)

    def fetch_rows(places, step, copies):
        for source, buffers in copies:
            gather(places, step, source, buffers)

    @T.prim_func
    def sparse_dkv(
        Q: T.Tensor((all_rows, dim), dtype),
        K: T.Tensor((total_k, heads_k, dim), dtype),
        V: T.Tensor((total_k, heads_k, dim), dtype),
        DOut: T.Tensor((all_rows, dim), dtype),
        Notes: T.Tensor((all_rows, 4), "float32"),  # from the dq kernel: lse, out . dout, diagonal, slope
        DK: T.Tensor((parts, total_k, heads_k, dim), "float32"),
        DV: T.Tensor((parts, total_k, heads_k, dim), "float32"),
        Blocks: T.Tensor((blocks, 5), "int32"),
        Ranges: T.Tensor((blocks, choosers, 2), "int32"),
        Readers: T.Tensor((readers,), "int32"),
        grid: T.int32,
        tiles: T.int32,
        splits: T.int32,
        heads: T.int32,
        span: T.int32,
        pack: T.int32,
        left: T.int32,
        right: T.int32,
        alibi: T.int32,
        scale: T.float32,
        softcap: T.float32,
    ):
        with T.Kernel(grid, threads=tile.threads) as index:
            k = T.alloc_shared((keys, dim), dtype)
            q = T.alloc_shared((2, rows, dim), dtype)
            dout = T.alloc_shared((2, rows, dim), dtype)
            notes = T.alloc_shared((2, rows, 4), "float32")
            places = T.alloc_shared((2, rows), "int32")
            entries = T.alloc_fragment((rows,), "int32")
            scores = T.alloc_fragment((keys, rows), "float32")
            if wants_dv:
                weights = T.alloc_fragment((keys, rows), dtype)
                dv = T.alloc_fragment((keys, dim), "float32")
                T.clear(dv)
            if wants_dk:
                v = T.alloc_shared((keys, dim), dtype)
                dweights = T.alloc_fragment((keys, rows), "float32")
                dscores = T.alloc_fragment((keys, rows), dtype)
                dk = T.alloc_fragment((keys, dim), "float32")
                T.clear(dk)

            # From the fastest: the tile within its block, the share of the rows, the block, the pack of heads.
            offset = T.alloc_var("int32", init=mod(index, tiles) * keys)
            split = T.alloc_var("int32", init=mod(div(index, tiles), splits))
            block = T.alloc_var("int32", init=mod(div(index, tiles * splits), blocks))
            first_head = T.alloc_var("int32", init=div(index, tiles * splits * blocks) * pack)
            kv_head = T.alloc_var("int32", init=div(first_head, div(heads, heads_k)))
            part = T.alloc_var("int32", init=div(mod(first_head, div(heads, heads_k)), pack) * splits + split)
            chooser = T.alloc_var("int32", init=div(first_head, div(heads, choosers)))
            slot = T.alloc_var("int32", init=Blocks[block, 0] + offset)
            count = T.alloc_var("int32", init=Blocks[block, 1] - offset)
            position = T.alloc_var("int32", init=Blocks[block, 2] + offset)
            origin = T.alloc_var("int32", init=Blocks[block, 4])
            start = T.alloc_var("int32", init=Ranges[block, chooser, 0])
            stop = T.alloc_var("int32", init=Ranges[block, chooser, 1])
            share = T.alloc_var("int32", init=div(stop - start + splits - 1, splits))
            first = T.alloc_var("int32", init=start + split * share)
            last = T.alloc_var("int32", init=T.min(first + share, stop) - 1)
            length = T.alloc_var("int32", init=0)
            if count > 0 and first <= last:
                # Readers ascend, so only the last can be cut short by the end of the sequence.
                length = ((last - first) * span + T.min(span, Blocks[block, 3] - origin - Readers[last] * span)) * pack
            walk = (origin, first, length, first_head, heads, span, pack)

            for j, d in fetching(T, keys, dim):
                k[j, d] = T.if_then_else(j < count, K[slot + j, kv_head, d], 0)
            if wants_dk:
                for j, d in fetching(T, keys, dim):
                    v[j, d] = T.if_then_else(j < count, V[slot + j, kv_head, d], 0)

            # Neither kind of padding needs a mask: a row of zeros adds nothing, and a key of zeros is not stored.
            copies = ((Q, q), (DOut, dout), (Notes, notes))
            find_rows(Readers, walk, 0, entries, places)
            find_rows(Readers, walk, 1, entries, places)
            T.sync_threads()
            fetch_rows(places, 0, copies)
            for step in T.serial(T.ceildiv(length, rows)):
                arrive(T)
                fetch_rows(places, step + 1, copies)
                find_rows(Readers, walk, step + 2, entries, places)
                now = step % 2
                T.gemm(k, q[now, :, :], scores, transpose_B=True, clear_accum=True, policy=by_keys)
                if wants_dk:
                    T.gemm(v, dout[now, :, :], dweights, transpose_B=True, clear_accum=True, policy=by_keys)
                    for j, i in T.Parallel(keys, rows):
                        dweights[j, i] -= notes[now, i, 1]
                if softcap > 0:
                    for j, i in T.Parallel(keys, rows):
                        scores[j, i] = T.tanh(scores[j, i] * (scale / softcap))
                        if wants_dk:
                            dweights[j, i] *= 1 - scores[j, i] * scores[j, i]
                for j, i in T.Parallel(keys, rows):
                    scores[j, i] *= T.if_then_else(softcap > 0, softcap, scale) * LOG2_E
                if alibi != 0:
                    for j, i in T.Parallel(keys, rows):
                        scores[j, i] -= notes[now, i, 3] * T.abs(notes[now, i, 2] - T.cast(position + j, "float32"))
                for j, i in T.Parallel(keys, rows):
                    scores[j, i] = T.if_then_else(
                        notes[now, i, 2] <= T.cast(position + j + left, "float32")
                        and notes[now, i, 2] >= T.cast(position + j - right, "float32"),
                        T.exp2(scores[j, i] - notes[now, i, 0]),
                        0,
                    )
                if wants_dv:
                    T.copy(scores, weights)
                    T.gemm(weights, dout[now, :, :], dv, policy=by_keys)
                if wants_dk:
                    for j, i in T.Parallel(keys, rows):
                        dscores[j, i] = scores[j, i] * dweights[j, i]
                    T.gemm(dscores, q[now, :, :], dk, policy=by_keys)

            arrive(T)  # no copy may outlive the thread block
            if wants_dv:
                for j, d in T.Parallel(keys, dim):
                    if j < count:
                        DV[part, slot + j, kv_head, d] = dv[j, d]
            if wants_dk:
                for j, d in T.Parallel(keys, dim):
                    if j < count:
                        DK[part, slot + j, kv_head, d] = dk[j, d] * scale

    return sparse_dkv
