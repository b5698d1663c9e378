"""Every feature of every available backend, on each device, against the definitions."""

import math
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from itertools import product
from types import ModuleType
from typing import NamedTuple

import torch

from ..._backends import cpu
from . import attention_trials, delta_rule_trials
from .trials import Declined

FAMILIES = (attention_trials, delta_rule_trials)
DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}


class Item(NamedTuple):
    family: ModuleType
    device: torch.device
    feature: str
    dtype: str
    backend: str
    instruction_set: str  # of the cpu backend; otherwise empty


class Outcome(NamedTuple):
    status: str  # ok, declined, mismatch or error
    detail: str
    share: float | None = None  # the largest error, as a share of what is allowed. None if it is not a number

    @property
    def failed(self) -> bool:
        return self.status in ("mismatch", "error")


def items(
    devices: Sequence[torch.device], backends: Collection[str], features: Collection[str], dtypes: Collection[str]
) -> list[Item]:
    """An empty collection stands for all. Backends come innermost, so that they share their expected values."""
    found = []
    for device, family in product(devices, FAMILIES):
        routes = [
            (backend.name, instruction_set)
            for backend in family.OP.backends
            if backend.name in (backends or [backend.name])
            and backend.serves(device.type)
            and not backend.unavailable()
            for instruction_set in (cpu.instruction_sets() if backend.name == "cpu" else [""])
        ]
        names = [name for name in family.NAMES if name in (features or [name])]
        found += [Item(family, device, *rest, *route) for *rest, route in product(names, dtypes or DTYPES, routes)]
    return found


def run(item: Item) -> Outcome:
    for dtype in DTYPES[item.dtype], *([torch.float8_e4m3fn] if item.feature == "fp8" else []):
        if not _holds(item.device, dtype):
            return Outcome("declined", f"{item.device} has no {dtype}")
    try:
        with cpu.use_instruction_set(item.instruction_set) if item.instruction_set else nullcontext():
            found = list(item.family.measure(item.feature, item.backend, DTYPES[item.dtype], item.device))
    except Declined as refusal:
        return Outcome("declined", str(refusal))
    except Exception as error:  # one kernel's failure is a finding, and must not hide the others
        return Outcome("error", f"{type(error).__name__}: {error}")
    shares = [error / allowed if math.isfinite(error) else math.inf for _, error, allowed in found]
    share = max(shares)
    name, worst, allowed = found[shares.index(share)]
    detail = f"{name} is off by {worst:.3g}, and {allowed:.3g} is allowed"
    return Outcome("ok" if share <= 1 else "mismatch", detail, share if share < math.inf else None)


def _holds(device: torch.device, dtype: torch.dtype) -> bool:
    """MPS has bfloat16 only from macOS 14 on, and no fp8 in torch 2.13."""
    try:
        if device.type == "mps":
            torch.zeros(1).to(dtype).to(device).float()
    except (TypeError, RuntimeError):
        return False
    return True
