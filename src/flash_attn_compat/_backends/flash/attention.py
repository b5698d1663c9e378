"""The real flash-attn: each call goes to the installed generation best suited to it."""

from collections.abc import Hashable

import torch

from ..._core.attention.backend import Backend, Kernel
from ..._core.attention.request import AnyCall, Facts
from . import packages
from .fa2 import FA2
from .fa3 import FA3
from .fa4 import FA4
from .generation import Generation
from .packages import NOT_INSTALLED, Package, Unusable

GENERATIONS: tuple[type[Generation], ...] = (FA2, FA3, FA4)
# By major compute capability. Elsewhere FA2 is the one that was tuned for the GPU.
_FASTEST_FIRST = {9: (FA3, FA4, FA2), 10: (FA4, FA2), 11: (FA4, FA2)}
_loaded: dict[type[Generation], Package | str] = {}


def _load(generation: type[Generation]) -> Package | str:
    """The package, or why it cannot be used."""
    if generation not in _loaded:
        try:
            _loaded[generation] = generation.load()
        except Unusable as reason:
            _loaded[generation] = str(reason)
    return _loaded[generation]


def _choose(facts: Facts) -> tuple[Generation | None, list[str]]:
    """The generation, and why those before it decline. Those after it stay unloaded: FA4 takes seconds to import."""
    gpu, reasons = packages.gpu_of(facts.q.device), list[str]()
    candidates = [g for g in _FASTEST_FIRST.get(gpu.arch // 10, GENERATIONS) if g.runs_on(gpu)]
    if not candidates:
        return None, [f"it needs sm_80 or newer, and this GPU is {gpu}"]
    for generation in candidates:
        package = _load(generation)
        if isinstance(package, str):
            why = [package]
        elif not (why := (kernel := generation(facts, gpu, package)).declines()):
            return kernel, reasons
        reasons += [f"{generation.name} {reason}" for reason in why]
    return None, reasons


def forget_packages() -> None:
    _loaded.clear()


class FlashAttn(Backend):
    name = "flash_attn"
    devices = ("cuda",)
    dtypes = (torch.float16, torch.bfloat16)
    features = FA2.features | FA3.features | FA4.features
    verified = (
        "FA2's and FA3's real Python wrappers ran on the CPU over stand-ins for their kernels. "
        "FA4 validated and compiled the calls under fake tensors. It has not run on a GPU."
    )

    def unavailable(self) -> str | None:
        if any(isinstance(_load(generation), Package) for generation in GENERATIONS):
            return None
        broken = [f"{g.name} {_load(g)}" for g in GENERATIONS if _load(g) != NOT_INSTALLED]
        return "; ".join(broken) or "flash-attn is not installed; pip install flash-attn or flash-attn-4"

    def declines(self, facts: Facts) -> list[str]:
        reasons = super().declines(facts)
        if facts.scores.softmax_scale <= 0:  # the kernels take the row maximum and the mask before they scale
            reasons.append("softmax_scale must be positive")
        if reasons or facts.q.dtype not in self.dtypes:
            return reasons
        kernel, passed_over = _choose(facts)
        return [] if kernel else passed_over

    def regime(self, request: AnyCall) -> Hashable:
        return tuple(generation.regime(request) for generation, found in _loaded.items() if isinstance(found, Package))

    def details(self, facts: Facts | None = None) -> list[str]:
        if facts is None:
            return [_status(generation) for generation in GENERATIONS]
        kernel, passed_over = _choose(facts)
        return [_status(type(kernel)), *passed_over] if kernel else []

    def kernel(self, facts: Facts) -> Kernel:
        kernel, _ = _choose(facts)
        assert kernel is not None
        return kernel


def _status(generation: type[Generation]) -> str:
    package = _load(generation)
    return f"{generation.name} {package if isinstance(package, str) else package.version}"


BACKEND = FlashAttn()
