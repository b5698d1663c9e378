"""Double buffering: one tile is multiplied while the next arrives.

`T.Pipelined` would do this, but it takes no zero-filled copies, and it unrolls the loop's body three times, which
makes a build take minutes. Here step `s` waits for all copies, starts the copy for `s + 1` into the other buffer,
and computes. The one barrier both publishes this step's tile and ends the last step's reads of the other buffer.
"""

from typing import Any


def fetching(T: Any, *extents: int) -> Any:
    """A parallel loop whose copies into shared memory are asynchronous. They are safe to read after `arrive`."""
    return T.Parallel(*extents, prefer_async=True, annotations={"parallel_async_without_async_commit_wait": True})


def arrive(T: Any) -> None:
    T.evaluate(T.ptx_commit_group())
    T.evaluate(T.ptx_wait_group(0))
    T.evaluate(T.sync_threads())
