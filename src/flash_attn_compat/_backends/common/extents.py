"""Where a sequence's tokens lie, for the kernels that work it out on the device.

Triton compiles this function and TileLang traces it, so it calls nothing but its own arguments. A tensor that was not
given is None. Every value is clamped, so that a wrong one gives a wrong result but no access outside a tensor.
"""

from typing import Any


def extent(
    load: "Any",  # (vector, index) -> value
    clamp: "Any",  # (value, low, high) -> value
    number: "Any",  # of the sequence
    room: "Any",  # the tokens in a row of the tensor, or the slots that a row of the block table addresses
    offsets: "Any",
    used: "Any",
    leftpad: "Any",
    rows: "Any",
    last_row: "Any",
    is_paged: "Any",
) -> Any:
    """The row, the first token in it, the length, and the length with the padding that follows."""
    row, start, span = number, 0, room
    if offsets is not None:
        if is_paged:
            span = clamp(load(offsets, number + 1) - load(offsets, number), 0, room)
        else:
            row, start = number * 0, clamp(load(offsets, number), 0, room)
            span = clamp(load(offsets, number + 1), start, room) - start
    length = span
    if used is not None:
        length = clamp(load(used, number), 0, span)
    if rows is not None:
        row = clamp(load(rows, number), 0, last_row)
    if leftpad is not None:
        pad = clamp(load(leftpad, number), 0, length)
        start, length, span = start + pad, length - pad, span - pad
    return row, start, length, span
