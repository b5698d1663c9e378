"""Which chip is simulated, and what has been asked of it."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import torch

SOCS = {"910B": "Ascend910B3", "A3": "Ascend910_9391", "950": "Ascend950PR_9599", "310P": "Ascend310P3"}


class Rejected(RuntimeError):
    """A call outside the documented limits."""


@dataclass
class Machine:
    chip: str = "910B"
    cann: str = "9.0.0"
    replaced_kernel: bool = False  # whether another package has put its own behind the recurrent delta rule
    seed: int = 67280421310721  # of the dropout generator
    offset: int = 0
    calls: list = field(default_factory=list)  # (operator, arguments)
    capturing: bool = False  # inside torch.npu.graph
    host_reads: int = 0  # each waits for the device
    blocking_uploads: int = 0  # and so does each of these
    aicpu: list = field(default_factory=list)  # the operators that would fall back to the slow scalar cores
    index_copies: int = 0  # the bytes of the tensors that were made contiguous so as to be indexed
    allocated: int = 0  # the bytes of all tensors made, and of those copies
    largest: int = 0  # the bytes of the largest tensor made or viewed

    def forget(self):
        self.calls, self.aicpu = [], []
        self.host_reads = self.blocking_uploads = self.index_copies = self.allocated = self.largest = 0

    def has_cann(self, *release):
        return tuple(map(int, self.cann.split(".")[:2])) >= release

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
