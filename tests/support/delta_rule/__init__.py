"""The gated delta rule's oracle and cases, for every backend's tests."""

from .cases import CASES, Case, prepare, random_case, run
from .oracle import recurrence

__all__ = ["CASES", "Case", "prepare", "random_case", "recurrence", "run"]
