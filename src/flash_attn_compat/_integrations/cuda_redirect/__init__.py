"""Running a program that was written for CUDA on another device. docs/cuda-programs.md describes what it sees.

Only the names that take or give a device are replaced, and only the operators of marked tensors are intercepted. A mode
would be shorter, but it holds for one thread, slows every operator and turns off PyTorch's fast paths.

A child process imports this file as it starts, so the others, which need torch, wait until the program imports it.
"""

import os
from importlib import import_module
from types import ModuleType

from ..after_import import after_import
from .callers import attempt

_PREFERENCE = ("npu", "xpu", "mps", "cpu")
_PARTS = """
    interception placement legacy_types loading generators runtime graphs precision operators kernels extensions
    distributed parallel internals torchscript compiled
"""

_target: str | None = None


def choose(wanted: bool | str) -> str | None:
    """The device that is to stand for CUDA, if any."""
    if not isinstance(wanted, bool | str):
        raise TypeError(f"redirect_cuda must be True, False or a device's name, such as 'cpu'; got {wanted!r}")
    if wanted is False or (_target and wanted in (True, _target)):
        return _target
    if _target:
        raise ValueError(f"cannot redirect CUDA to {wanted!r}, because it already goes to {_target}")

    from ..devices import devices

    present = devices()
    kinds = {device.type for device in present}
    if "cuda" in kinds:
        return None
    name = next(kind for kind in _PREFERENCE if kind in kinds) if wanted is True else wanted.strip().lower()
    if name not in kinds and name not in map(str, present):
        raise ValueError(f"cannot redirect CUDA to {wanted!r}; this machine has {', '.join(map(str, present))}")
    return name


def redirect(device: str, *, hopper: bool) -> None:
    """`hopper` reports the compute capability that FlashAttention-3's users test for."""
    global _target

    def describe(torch: ModuleType) -> None:
        gpu = import_module(".gpu", __name__).GPU
        gpu.capability = (9, 0) if hopper else (8, 0)
        if gpu.real != torch.device(device):  # a place is known by its identity
            gpu.real = torch.device(device)

    after_import("torch", describe)
    if _target is None:
        _target = device
        after_import("torch", lambda torch: _patch(*_PARTS.split()))
        if os.environ.setdefault("TRITON_INTERPRET", "1") == "1":
            after_import("triton", lambda triton: _patch("triton_interpreter"))


def _patch(*parts: str) -> None:
    for part in parts:
        attempt(lambda name: import_module(f".{name}", __name__).patch(), part)
