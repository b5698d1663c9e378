"""One suite for every backend: `run(case, backend, dtype, device)` over `CASES` and `random_case(seed)`."""

from .cases import CASES, Case, random_case
from .mask_cases import MASK_CASES, random_masked_case, tile_edge_cases
from .runner import prepare, run

__all__ = ["CASES", "MASK_CASES", "Case", "prepare", "random_case", "random_masked_case", "run", "tile_edge_cases"]
