"""A cache that cannot grow without bound, and whose hits cost no more than a dictionary's."""

from typing import Any, TypeVar

MOST_KEPT = 4096
Value = TypeVar("Value")


class Cache(dict[Any, Value]):
    """It starts afresh when it is full. Threads may share it."""

    def __init__(self, most: int = MOST_KEPT) -> None:
        self.most = most

    def keep(self, key: Any, value: Value) -> Value:
        if len(self) >= self.most and key not in self:
            self.clear()
        self[key] = value
        return value
