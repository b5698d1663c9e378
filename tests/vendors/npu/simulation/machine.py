"""Which chip is simulated, and what has been asked of it."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import torch

SOCS = {"910B": "Ascend910B3", "A3": "Ascend910_9391", "950": "Ascend950PR_9599"}


class Rejected(RuntimeError):
    """A call outside the documented limits."""


@dataclass
class Machine:
    chip: str = "910B"
    cann: str = "9.0.0"
    seed: int = 67280421310721  # of the dropout generator
    offset: int = 0
    calls: list = field(default_factory=list)  # (operator, arguments)
    host_reads: int = 0
    largest: int = 0  # the bytes of the largest tensor made

    def forget(self):
        self.calls, self.host_reads, self.largest = [], 0, 0

    @property
    def operators(self):
        return [name for name, _ in self.calls]


MACHINE = Machine()


def require(condition, rule):
    if not condition:
        raise Rejected(rule)


def undefined(*shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, dtype=dtype)


def bind(schema, args, kwargs):
    """Every argument of an operator by name, with the schema's defaults."""
    given = dict(zip((x.name for x in schema.arguments), args, strict=False)) | kwargs
    return SimpleNamespace(**{x.name: given.get(x.name, x.default_value) for x in schema.arguments})
