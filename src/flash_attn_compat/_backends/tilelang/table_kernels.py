# The annotations of a kernel are TileLang expressions, which mypy cannot resolve.
# mypy: disable-error-code="name-defined"
"""The kernels that write the tables of schedule.py. Each thread works alone, on one sequence or on one list.

Index values cannot be checked without a host read, so they are clamped here, and no later kernel leaves its tensors.
The note on quotients in query_kernels.py holds here too.
"""

from dataclasses import dataclass
from operator import getitem
from typing import Any, NamedTuple, no_type_check

from ..common.extents import extent

THREADS = 128
# `Sequences` is (batch, 2, 3). With pages, the start of the keys is their row in the block table.
QUERIES, KEYS = 0, 1
FIRST_BLOCK, START, LENGTH = 0, 1, 2


class Table(NamedTuple):
    """All that is fixed when a table's kernel is compiled."""

    kernel: str  # "sequences", "queries" or "keys"
    masked: bool = False  # whether the blocks are chosen by a mask, and not by indices
    # Whether the call has each of the vectors that the sequences' kernel takes, and then whether it has pages.
    given: tuple[bool, ...] = ()


@dataclass
class _Block:
    """The fields are run-time values."""

    sequence: Any
    position: Any  # of its first token, in the sequence
    start: Any  # of that token, in the flattened tensor
    size: Any


def table_kernel(T: Any, table: Table) -> Any:
    return _sequence_kernel(T, table) if table.kernel == "sequences" else _list_kernel(T, table)


@no_type_check
def _sequence_kernel(T: Any, table: Table) -> Any:
    batch = T.dynamic("batch")
    sizes = [T.dynamic(f"size_{n}") for n in range(6)]

    *given, is_paged = table.given

    def describe(b, vectors, last_row, room_q, room_k, span, block_k):
        """The sequence's two rows of `Sequences`."""
        offsets_q, used_q, offsets_k, used_k, leftpad, rows = (
            x if is_given else None for x, is_given in zip(vectors, given, strict=True)
        )
        row, start, length, _ = extent(getitem, T.clamp, b, room_q, offsets_q, used_q, None, None, 0, False)
        queries = first_block(b, offsets_q, start, room_q, span), row * room_q + start, length
        row, start, length, _ = extent(
            getitem, T.clamp, b, room_k, offsets_k, used_k, leftpad, rows, last_row, is_paged
        )
        keys = first_block(b, offsets_k, start, room_k, block_k), row if is_paged else row * room_k + start, length
        return queries, keys

    def write(Sequences, b, sides):
        for side, values in enumerate(sides):
            for column, value in enumerate(values):
                T.buffer_store(Sequences, value, [b, side, column])

    def first_block(b, offsets, start, room, size):
        """A packed sequence may need one more block than its share of the tokens fills."""
        if offsets is None:
            return b * T.truncdiv(room + size - 1, size)
        return T.truncdiv(start, size) + T.min(size - 1, 1) * b

    @T.prim_func
    def sparse_sequences(
        Sequences: T.Tensor((batch, 2, 3), "int32"),
        OffsetsQ: T.Tensor((sizes[0],), "int32"),
        UsedQ: T.Tensor((sizes[1],), "int32"),
        OffsetsK: T.Tensor((sizes[2],), "int32"),
        UsedK: T.Tensor((sizes[3],), "int32"),
        Pads: T.Tensor((sizes[4],), "int32"),
        Rows: T.Tensor((sizes[5],), "int32"),
        last_row: T.int32,
        room_q: T.int32,
        room_k: T.int32,
        span: T.int32,
        block_k: T.int32,
    ):
        with T.Kernel(T.ceildiv(batch, THREADS), threads=THREADS) as group:
            for lane in T.Parallel(THREADS):
                b = group * THREADS + lane
                if b < batch:
                    vectors = OffsetsQ, UsedQ, OffsetsK, UsedK, Pads, Rows
                    write(Sequences, b, describe(b, vectors, last_row, room_q, room_k, span, block_k))

    return sparse_sequences


@no_type_check
def _list_kernel(T: Any, table: Table) -> Any:
    batch, blocks, choosers, splits, entries = map(T.dynamic, ("batch", "blocks", "choosers", "splits", "entries"))
    masks, rows, columns, page_rows, pages = map(T.dynamic, ("masks", "rows", "columns", "page_rows", "pages"))
    choice_shape = (masks, choosers, rows, columns) if table.masked else (rows, choosers, columns)
    choice_dtype = "uint8" if table.masked else "int32"
    div, mod = T.truncdiv, T.truncmod  # nothing negative is divided

    def stored(value):
        return T.alloc_var("int32", init=value)

    @T.macro
    def search(Values, start, stop, others, bound):
        """The first place from `start` to `stop` that holds `bound` or more. `others` indexes the other axes."""
        low = stored(start)
        high = stored(stop)
        while low < high:
            middle = stored(low + div(high - low, 2))
            if Values[(middle, *others)] < bound:
                low = middle + 1
            else:
                high = middle
        return low

    @T.macro
    def find_block(Sequences, side, number, size):
        """The blocks' number is an upper bound, so some are empty. So are those before the first offset."""
        b = stored(T.max(search(Sequences, 0, batch, (side, FIRST_BLOCK), number + 1) - 1, 0))
        length = stored(Sequences[b, side, LENGTH])
        own = stored(T.min(number - Sequences[b, side, FIRST_BLOCK], div(length + size - 1, size)))
        position = stored(T.if_then_else(own < 0, length, T.min(own * size, length)))
        start = stored(Sequences[b, side, START] + position)
        used = stored(T.min(length - position, size))
        return _Block(b, position, start, used)

    @T.macro
    def slot_of(Pages, origin, position, page_size, last_page):
        slot = stored(origin + position)
        if page_size != 0:
            page = stored(div(position, page_size))
            slot = T.clamp(Pages[origin, page], 0, last_page) * page_size + position - page * page_size
        return slot

    def sparse_query_lists(
        Blocks: T.Tensor((splits, blocks, 5), "int32"),
        Ranges: T.Tensor((splits, blocks, choosers, 2), "int32"),
        Chosen: T.Tensor((entries, 2), "int32"),
        Sequences: T.Tensor((batch, 2, 3), "int32"),
        Choice: T.Tensor(choice_shape, choice_dtype),  # indices ascend, and those below 0 select nothing
        Pages: T.Tensor((page_rows, pages), "int32"),
        first_block: T.int32,
        span: T.int32,
        block_k: T.int32,
        left: T.int32,
        right: T.int32,
        pieces: T.int32,  # of block_k keys, in a block of the caller's
        page_size: T.int32,  # or 0
        last_page: T.int32,
        tokens: T.int32,
    ):
        with T.Kernel(T.ceildiv(blocks * choosers, THREADS), threads=THREADS) as group:
            for lane in T.Parallel(THREADS):
                index = group * THREADS + lane
                if index < blocks * choosers:
                    block = stored(mod(index, blocks))
                    chooser = stored(div(index, blocks))
                    at = find_block(Sequences, QUERIES, first_block + block, span)
                    origin = stored(Sequences[at.sequence, KEYS, START])
                    seqlen_k = stored(Sequences[at.sequence, KEYS, LENGTH])
                    diagonal = stored(at.position + seqlen_k - Sequences[at.sequence, QUERIES, LENGTH])
                    first = stored(T.max(diagonal - left, 0))
                    end = stored(T.clamp(diagonal + at.size + right, 0, seqlen_k))
                    end_column = stored(div(end + pieces * block_k - 1, pieces * block_k))
                    mask = stored(mod(at.sequence, masks) if table.masked else 0)
                    row = stored(div(at.position, span) if table.masked else at.start)
                    begin = stored(index * columns * pieces)
                    stop = stored(begin)
                    last = stored(-1)
                    if at.size > 0 and row < rows:
                        for n in T.serial(T.min(columns, end_column) if table.masked else columns):
                            if table.masked:
                                column = stored(T.if_then_else(Choice[mask, chooser, row, n] != 0, n, -1))
                            else:
                                column = stored(Choice[row, chooser, n])
                            if last < column and column < end_column:
                                last = column
                                for piece in T.serial(pieces):
                                    position = stored((column * pieces + piece) * block_k)
                                    if first < position + block_k and position < end:
                                        Chosen[stop, 0] = position
                                        Chosen[stop, 1] = slot_of(Pages, origin, position, page_size, last_page)
                                        stop += 1
                    share = stored(div(stop - begin + splits - 1, splits))
                    for split in T.serial(splits):
                        for side in T.serial(2):
                            Ranges[split, block, chooser, side] = T.min(begin + share * (split + side), stop)
                        if chooser == 0:
                            Blocks[split, block, 0] = split * tokens + at.start
                            Blocks[split, block, 1] = at.size
                            Blocks[split, block, 2] = diagonal
                            Blocks[split, block, 3] = end
                            Blocks[split, block, 4] = at.sequence

    def sparse_key_lists(
        Blocks: T.Tensor((blocks, 5), "int32"),
        Ranges: T.Tensor((blocks, choosers, 2), "int32"),
        Readers: T.Tensor((entries,), "int32"),  # with indices, it is only read: each chooser's chosen slots, sorted
        Sequences: T.Tensor((batch, 2, 3), "int32"),
        Choice: T.Tensor(choice_shape, choice_dtype),
        first_block: T.int32,
        span: T.int32,
        block_k: T.int32,
        left: T.int32,
        right: T.int32,
    ):
        with T.Kernel(T.ceildiv(blocks * choosers, THREADS), threads=THREADS) as group:
            for lane in T.Parallel(THREADS):
                index = group * THREADS + lane
                if index < blocks * choosers:
                    block = stored(mod(index, blocks))
                    chooser = stored(div(index, blocks))
                    at = find_block(Sequences, KEYS, first_block + block, block_k)
                    if table.masked:
                        origin = stored(Sequences[at.sequence, QUERIES, START])
                        seqlen_q = stored(Sequences[at.sequence, QUERIES, LENGTH])
                        own_query = stored(at.position + seqlen_q - Sequences[at.sequence, KEYS, LENGTH])
                        first_row = stored(div(T.max(own_query - right, 0), span))
                        end_row = stored(div(T.clamp(own_query + at.size + left, 0, seqlen_q) + span - 1, span))
                        mask = stored(mod(at.sequence, masks))
                        column = stored(div(at.position, block_k))
                        begin = stored(index * rows)
                        stop = stored(begin)
                        if at.size > 0 and column < columns:
                            for row in T.serial(first_row, T.min(end_row, rows)):
                                if Choice[mask, chooser, row, column] != 0:
                                    Readers[stop] = row
                                    stop += 1
                    else:
                        origin, seqlen_q = 0, rows
                        own = stored(chooser * rows * columns)
                        begin = search(Readers, own, own + rows * columns, (), at.start)
                        stop = search(Readers, own, own + rows * columns, (), at.start + 1)
                    Ranges[block, chooser, 0] = begin
                    Ranges[block, chooser, 1] = stop
                    if chooser == 0:
                        Blocks[block, 0] = at.start
                        Blocks[block, 1] = at.size
                        Blocks[block, 2] = at.position
                        Blocks[block, 3] = origin + seqlen_q
                        Blocks[block, 4] = origin

    return T.prim_func(sparse_query_lists if table.kernel == "queries" else sparse_key_lists)
