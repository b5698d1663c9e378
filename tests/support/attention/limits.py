"""Calls that a vendor's kernel must not be given on real hardware."""

from dataclasses import replace


def within_limits(case, backend):
    """FA2's paged varlen kernel may write out of bounds for a sequence with more queries than keys."""
    if backend == "flash_attn" and case.layout == "varlen" and case.page_size:
        return replace(case, lengths=tuple((queries, max(queries, keys)) for queries, keys in case.lengths))
    return case
