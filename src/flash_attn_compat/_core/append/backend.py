"""What a backend of the append implements. Its request is that of attention, with the tokens in `request.new`."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ..attention.request import Facts, Request
from ..dispatch import backend


class Appended(NamedTuple):
    rotated: Tensor | None  # the queries, contiguous. None without rotary
    seqused_k: Tensor  # counts the new tokens
    undo: Callable[[], None] | None = None  # restores the caches, if attention then fails


class Backend(backend.Backend[Facts]):
    """Rotates, quantises and stores. On a device the lengths and pages may be unchecked, and may lead nowhere."""

    all_features = {}  # noqa: RUF012
    features = frozenset()
    has_regimes = False
    checks_appends: bool = False  # whether `forward` checks the lengths and pages, before it writes

    def forward(self, request: Request) -> Appended:
        raise NotImplementedError
