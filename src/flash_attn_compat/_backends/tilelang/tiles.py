"""The kernels' static configurations, and what each needs of a GPU."""

from typing import NamedTuple

HEAD_DIMS = (64, 96, 128, 256)
_STAGES = 2  # tiles in shared memory: one is multiplied while the next arrives
_TABLES = 3 * 1024  # bytes for the few numbers that are kept for each row, and for alignment
# (rows, keys), largest first. A row is one head of one query.
SHAPES = {
    "forward": ((128, 64), (64, 64), (32, 32), (16, 32)),
    "dq": ((64, 64), (32, 32), (16, 32)),
    "dkv": ((32, 64),),
    # Two accumulators of 256 channels would not fit in a thread's registers.
    "dk": ((16, 64),),
    "dv": ((16, 64),),
}


class Tile(NamedTuple):
    """With the dtype, all that is fixed when a kernel is compiled."""

    kernel: str  # a key of SHAPES
    head_dim: int
    rows: int
    keys: int

    @property
    def walks_keys(self) -> bool:
        """Whether it holds rows and walks over keys, and not the reverse."""
        return self.kernel in ("forward", "dq")

    @property
    def threads(self) -> int:
        """A warp for every 16 held rows or keys, so that no reduction crosses warps."""
        return 2 * (self.rows if self.walks_keys else self.keys)

    @property
    def shared_bytes(self) -> int:
        """TileLang builds a kernel that overflows shared memory without complaint, so it is counted here."""
        if self.walks_keys:
            held = self.rows * (1 if self.kernel == "forward" else 2)
            return 2 * self.head_dim * (held + _STAGES * 2 * self.keys) + _TABLES
        held = self.keys * (1 if self.kernel == "dv" else 2)
        return 2 * self.head_dim * (held + _STAGES * 2 * self.rows) + _TABLES


def kernels_for(head_dim: int) -> tuple[str, ...]:
    return ("forward", "dq", "dkv") if head_dim <= 128 else ("forward", "dq", "dk", "dv")


def choose(kernel: str, head_dim: int, block_rows: int, block_k: int, shared_bytes: int) -> Tile:
    """The largest tile that fits in shared memory and that a block fills by more than half, else the smallest."""
    tiles = [Tile(kernel, head_dim, *shape) for shape in SHAPES[kernel]]
    tiles = [tile for tile in tiles if tile.shared_bytes <= shared_bytes]
    for tile in tiles:
        if 2 * block_k > tile.keys and (2 * block_rows > tile.rows or not tile.walks_keys):
            return tile
    return tiles[-1]
