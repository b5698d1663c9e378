"""What this process has: the chip, the CANN release and torch_npu's operators."""

import re
from functools import cache
from importlib import import_module
from typing import NamedTuple

import torch

from ..._core.dispatch.torch_private import argument_names

# By SoC name. A bare "Ascend910B" is a first-generation chip, which has no fused attention.
_CHIPS = {"910B": r"Ascend910B\d", "A3": r"Ascend910_93", "950": r"Ascend(950|910_95)", "310P": r"Ascend310P"}


class Stack(NamedTuple):
    problem: str | None  # why nothing can run; None if all is well
    chip: str = ""  # a key of _CHIPS
    cann: tuple[int, ...] = ()  # major and minor; empty, and so older than any, if torch_npu cannot tell


@cache
def stack() -> Stack:
    try:
        npu = import_module("torch_npu").npu
        if not npu.is_available():
            return Stack("torch_npu finds no Ascend device")
        soc = npu.get_device_name()
        release = npu.utils.get_cann_version() if hasattr(npu.utils, "get_cann_version") else ""
    except Exception as error:  # a missing CANN library or a torch of another version can raise anything
        if isinstance(error, ModuleNotFoundError) and error.name == "torch_npu":
            return Stack("torch_npu is not installed; pip install torch-npu")
        return Stack(f"torch_npu failed to load ({type(error).__name__}: {error})")
    for chip, pattern in _CHIPS.items():
        if re.match(pattern, soc):
            return Stack(None, chip, tuple(map(int, re.findall(r"\d+", release)[:2])))
    return Stack(f"{soc} lacks the fused operators; they need one of the Ascend {', '.join(_CHIPS)}")


def has_operator(name: str, *arguments: str) -> bool:
    """Whether the installed torch_npu defines this operator, with these arguments."""
    operator = getattr(torch.ops.npu, name, None)
    return operator is not None and argument_names(operator.default).issuperset(arguments)
