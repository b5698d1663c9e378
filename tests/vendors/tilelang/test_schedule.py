"""The tables that the kernels read, made by the table kernels' source on the CPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from flash_attn_compat._backends.tilelang.schedule import MOST_ENTRIES, Schedule
from flash_attn_compat._core.attention.request import Request
from flash_attn_compat.sparse import local_global_mask, prepare_blocks
from tests.support.attention import CASES, prepare
from tests.vendors.tilelang.on_cpu import build

Q, K = torch.zeros(40, 4, 64), torch.zeros(70, 2, 64)


def launch(table, *arguments):
    build(table, torch.float16)(*arguments)


class Kernels(TorchDispatchMode):
    """Counts the operators that would launch something on a GPU."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view and "empty" not in func.__name__
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("form", "most"), [("indices", 9), ("mask", 5)])
@pytest.mark.parametrize("layout", ["plain", "varlen"])
def test_both_passes_take_a_few_kernels_and_read_nothing_on_the_host(form, most, layout):
    _, kwargs = prepare(CASES[f"{form}-{layout}"], torch.float16)
    tensors = {name: x.to("meta") for name, x in kwargs.items() if torch.is_tensor(x)}  # these cannot be read
    request, launches = Request.of(**tensors, window_right=0, block_q=32 * (form == "mask"), block_k=32), []
    with Kernels() as kernels:
        schedule = Schedule(request, lambda *arguments: launches.append(arguments))
        tables = [*schedule.for_queries(), *schedule.for_keys()]
    assert all(x.dtype == torch.int32 and x.is_contiguous() for batch in tables for x in batch)
    assert kernels.count + len(launches) <= most


def lists_of(tables):
    """Each block's row, and the entries of all its choosers."""
    for row, choosers in zip(tables.blocks.tolist(), tables.ranges.tolist(), strict=True):
        assert all(0 <= start <= stop <= len(tables.entries) for start, stop in choosers)
        yield row, torch.cat([tables.entries[start:stop] for start, stop in choosers])


@pytest.mark.parametrize("seed", range(40))
def test_bad_offsets_lead_no_kernel_out_of_bounds(seed):
    torch.manual_seed(seed)
    cu_q, cu_k = torch.randint(-20, 120, (2, 5))
    indices, mask = torch.randint(-9, 9, (40, 2, 3)), torch.ones(1, 4, 2, 3, dtype=torch.bool)
    sparsity = {"block_indices": indices} if seed % 2 else {"block_mask": mask, "block_q": 8}
    schedule = Schedule(Request.of(Q, K, K, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, block_k=16, **sparsity), launch)
    for (start, size, _, end, sequence), chosen in lists_of(*schedule.for_queries()):
        positions, slots = chosen.unbind(1)
        assert 0 <= start <= start + size <= len(Q) and 0 <= sequence < 4
        assert ((slots >= 0) & (positions < end) & (slots + end - positions <= len(K))).all()
    for (slot, size, _, end, origin), readers in lists_of(*schedule.for_keys()):
        assert 0 <= slot <= slot + size <= len(K) and origin >= 0 and end <= len(Q)
        assert ((readers >= 0) & (origin + readers * schedule.grain.span < end)).all()


@pytest.mark.parametrize("seed", range(20))
def test_bad_pages_rows_and_lengths_lead_no_kernel_out_of_bounds(seed):
    torch.manual_seed(seed)
    q, cache = torch.zeros(6, 1, 4, 64), torch.zeros(5, 16, 2, 64)
    lengths, rows, pads = torch.randint(-10, 90, (3, 6))
    places = {"block_table": torch.randint(-9, 20, (7, 4))} if seed % 2 else {"cache_leftpad": pads % 20 - 4}
    sparsity = {"block_indices": torch.randint(-1, 5, (6, 1, 2, 3)), "block_k": 16}
    schedule = Schedule(
        Request.of(q, cache, cache, seqused_k=lengths, cache_batch_idx=rows, **places, **sparsity), launch
    )
    for (*_, end, _), chosen in lists_of(*schedule.for_queries()):
        positions, slots = chosen.unbind(1)
        assert ((slots >= 0) & (slots + (end - positions).clamp(max=16) <= 5 * 16)).all()


def long_call(tokens, heads, prepare_mask):
    x = torch.zeros(1, 1, heads, 64).expand(-1, tokens, -1, -1)
    mask = local_global_mask(tokens, tokens, 64, local_blocks=4, causal=True).expand(-1, heads, -1, -1)
    return Request.of(x, x, x, block_mask=prepare_mask(mask), block_q=64, block_k=64, window_right=0)


def test_a_large_mask_has_tables_of_a_bounded_size():
    request = long_call(2**17, 8, lambda mask: mask)
    schedule = Schedule(request, launch)
    for batches in schedule.for_queries(), schedule.for_keys():
        counts = [(len(tables.entries), tables.ranges.diff().sum()) for tables in batches]
        room, used = zip(*counts, strict=True)
        assert (
            max(room) <= MOST_ENTRIES < request.mask.block_mask.numel() and sum(used) == request.mask.block_mask.sum()
        )


def test_a_prepared_mask_has_its_tables_built_once_and_in_proportion_to_what_it_keeps():
    request = long_call(2**15, 4, prepare_blocks)
    tables = [*Schedule(request, launch).for_queries(), *Schedule(request, launch).for_keys()]
    assert sum(x.numel() for batch in tables for x in batch) < 5 * request.mask.block_mask.sum()
    with Kernels() as kernels:
        Schedule(request, None).for_queries(), Schedule(request, None).for_keys()
    assert kernels.count == 0
    request.mask.block_mask.zero_()
    assert not any(batch.ranges.diff().any() for batch in Schedule(request, launch).for_queries())
