"""Reads the CUDA that TileLang generates, for what neither the C target nor the compiler would notice."""

import re

_COPY = re.compile(r"cp_async_gs\w*<\d+>\(\(&\(\(\(\w+\*\)(\w+)\)\[(.*?)\]")
_ARRIVAL = ["tl::cp_async_commit();", "tl::cp_async_wait<0>();", "__syncthreads();"]


def shared_bytes(host_source):
    """What a launch asks for. It is the last argument."""
    return int(re.findall(r"v_int64\) = \(\(int64_t\)(\d+)\);", host_source)[-1])


def races(source):
    """The buffers of shared memory that are used, or left, while a copy into them may still be on its way.

    Copies arrive through a commit, a wait for all of them and a barrier, which no branch may enclose. In the loop over
    steps, a copy fills the stage that the step before was reading, so it must come after that barrier too.
    """
    lines = source.splitlines()
    start = next(index for index, line in enumerate(lines) if line.startswith("  for (int step = 0"))
    stop = lines.index("  }", start)
    copied = {copy[1] for copy in _COPY.finditer(source)}
    before, step, after = lines[:start], lines[start + 1 : stop], lines[stop + 1 :]
    at_start, _ = _walk(before, "  ", set())
    in_step, _ = _walk(step, "    ", copied)
    at_end, pending = _walk(after, "  ", copied)
    return at_start | in_step | at_end | pending


def _walk(lines, indent, pending):
    """Returns the pending buffers that the lines touch, and those that are pending after them."""
    found, pending, arrival = set(), set(pending), [indent + statement for statement in _ARRIVAL]
    for index, line in enumerate(lines):
        if lines[index : index + 3] == arrival:
            pending = set()
        if (copy := _COPY.search(line)) and "step + 1" not in copy[2]:
            pending.add(copy[1])
        else:
            found |= {name for name in pending if re.search(rf"\*\){name}\)", line)}
    return found, pending
