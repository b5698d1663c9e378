"""One suite for every backend: `run(case, backend, dtype, device)` over `CASES` and `random_case(seed)`."""

from .cases import CASES, Case, random_case
from .runner import prepare, run

__all__ = ["CASES", "Case", "prepare", "random_case", "run"]
