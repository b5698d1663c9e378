"""The device's random generator, which is apart from the host's."""

import warnings
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from . import host
from .callers import always, for_all, nothing, show, stand_in
from .gpu import GPU, names_cuda

_Generator = torch.Generator
_SALT = 0x9E3779B9  # with the host's seed, the device's noise would repeat the host's weights and data
_DEFAULT = torch.default_generator  # the device's, where that is the CPU


class _DeviceGenerator(_Generator):
    """`torch.Generator("cuda")` on a CPU."""

    device = property(lambda self: GPU.shown(GPU.real))

    def manual_seed(self, seed: int) -> torch.Generator:
        return _Generator.manual_seed(self, seed ^ _SALT)

    def initial_seed(self) -> int:
        return _Generator.initial_seed(self) ^ _SALT

    def get_state(self) -> Tensor:
        return host.settle(_Generator.get_state(self), True)

    def set_state(self, new_state: Tensor) -> torch.Generator:
        if len(new_state) == len(_DEFAULT.get_state()):
            return _Generator.set_state(self, new_state)
        return _Generator.manual_seed(self, _seed_from(new_state))

    def __reduce__(self) -> Any:
        return _DeviceGenerator, (), _Generator.__reduce__(self)[2]


def patch() -> None:
    if GPU.real.type == "cpu":
        rng: Any = SimpleNamespace(
            manual_seed=lambda seed: _DeviceGenerator.manual_seed(_DEFAULT, seed),  # type: ignore[arg-type]
            initial_seed=lambda: _DeviceGenerator.initial_seed(_DEFAULT),  # type: ignore[arg-type]
            get_rng_state=lambda: host.settle(_DEFAULT.get_state(), True),
            set_rng_state=_DEFAULT.set_state,
        )
        show(torch.cuda, {"default_generators": defaultdict(always(_DEFAULT))})
    else:
        rng = GPU.module
    if GPU.is_split:
        host.generator.set_state(_DEFAULT.get_state())
        rng.manual_seed(_DEFAULT.initial_seed())
        for module in torch, torch.random:
            module.default_generator = host.generator  # type: ignore[attr-defined]
            for_all(module, "get_rng_state", lambda: host.settle(host.generator.get_state(), True))

    def set_rng_state(new_state: Tensor, device: Any = None) -> None:
        if len(new_state) == len(rng.get_rng_state()):
            rng.set_rng_state(new_state)
        else:
            rng.manual_seed(_seed_from(new_state))

    functions = {
        "manual_seed manual_seed_all": lambda seed: nothing(rng.manual_seed(int(seed))),
        "seed seed_all": lambda: nothing(rng.manual_seed(_Generator().seed())),
        "initial_seed": getattr(rng, "initial_seed", torch.initial_seed),
        "get_rng_state": lambda device=None: rng.get_rng_state(),
        "set_rng_state": set_rng_state,
        "get_rng_state_all": lambda: [rng.get_rng_state() for _ in range(GPU.count())],
        "set_rng_state_all": lambda new_states: set_rng_state(new_states[GPU.current % len(new_states)]),
    }
    for names, function in functions.items():
        for name in names.split():
            for owner in torch.cuda, torch.cuda.random:
                for_all(owner, name, function)
    show(torch, {"Generator": stand_in(_Generator, _new_generator)})


def _new_generator(device: Any = "cpu") -> torch.Generator:
    return _DeviceGenerator() if GPU.is_split and names_cuda(device) else _Generator(GPU.place(device))


def _seed_from(state: Tensor) -> int:
    """For a checkpoint that was saved on CUDA, where the state is a seed and an offset."""
    warnings.warn(f"{GPU.real} cannot continue CUDA's random stream, and starts one from its state", stacklevel=4)
    return sum(state.view(torch.int64).tolist()) % 2**63
