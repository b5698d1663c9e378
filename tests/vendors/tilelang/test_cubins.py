"""The kernels compile for CUDA. That shows valid layouts and code, and nothing of what a launch would compute."""

import os
import re
from itertools import product

import pytest
import torch

from flash_attn_compat._backends.tilelang import toolchain
from flash_attn_compat._backends.tilelang.table_kernels import Table
from flash_attn_compat._backends.tilelang.tiles import HEAD_DIMS, SHAPES, Tile, kernels_for
from tests.vendors.tilelang import generated

AMPERE, HOPPER = toolchain.Gpu(8, 0), toolchain.Gpu(9, 0)
DTYPES = (torch.bfloat16, torch.float16)
TILES = [Tile(kernel, dim, *shape) for dim in HEAD_DIMS for kernel in kernels_for(dim) for shape in SHAPES[kernel]]
# Every tile meets both architectures and both dtypes.
EVERY = [
    (tile, DTYPES[(n + m) % 2], gpu)
    for (m, gpu), (n, tile) in product(enumerate((HOPPER, AMPERE)), enumerate(TILES))
    if tile.shared_bytes <= gpu.shared_bytes
]
SAMPLE = {
    (Tile("forward", 128, 128, 64), HOPPER),
    (Tile("forward", 96, 16, 32), AMPERE),
    (Tile("dq", 64, 64, 64), HOPPER),
    (Tile("dkv", 128, 32, 64), HOPPER),
    (Tile("dk", 256, 16, 64), AMPERE),
}
BUILDS = [(tile, dtype, gpu) for tile, dtype, gpu in EVERY if os.environ.get("ALL_CUBINS") or (tile, gpu) in SAMPLE]


@pytest.mark.parametrize(
    ("tile", "dtype", "gpu"), BUILDS, ids=["-".join(map(str, (*tile, dtype, gpu.arch))) for tile, dtype, gpu in BUILDS]
)
def test_compiles(tile, dtype, gpu):
    kernel = toolchain.build(tile, dtype, gpu)
    source = kernel.get_kernel_source()
    assert "cp_async_gs_conditional<16>" in source, "the tiles must arrive asynchronously, 16 bytes at a time"
    assert ("wgmma_ss" if gpu == HOPPER and tile.threads >= 128 else "mma_sync") in source
    # The kernels place their own barriers, so no reduction may need one: each stays within four lanes of a warp.
    assert set(re.findall(r"AllReduce<tl::\w+, (\d+)", source)) <= {"4"}
    assert 0.7 * tile.shared_bytes < generated.shared_bytes(kernel.get_host_source()) <= tile.shared_bytes
    assert not generated.races(source)
    for statement, weaker in ("__syncthreads();", ""), ("cp_async_wait<0>", "cp_async_wait<1>"):
        assert generated.races(source.replace(statement, weaker)), "the check must be able to fail"


TABLES = [Table(side, masked) for side in ("queries", "keys") for masked in (False, True)]
TABLES.append(Table("sequences", given=(True, True, True, True, False, True, True)))


@pytest.mark.parametrize("table", TABLES, ids=str)
@pytest.mark.parametrize("gpu", [AMPERE, HOPPER], ids=lambda gpu: gpu.arch)
def test_a_table_has_one_thread_for_each_list(table, gpu):
    source = toolchain.build(table, torch.bfloat16, gpu).get_kernel_source()
    assert "threadIdx.x" in source and "__shared__" not in source


def test_the_sample_can_be_chosen():
    assert {(tile, gpu) for tile, _, gpu in EVERY} >= SAMPLE
