"""The random generators: one for each index, and the host's."""

import warnings
from collections.abc import Iterator
from itertools import count
from typing import Any

import torch
from torch import Tensor

from .callers import Function, for_all, nothing, show, stand_in
from .gpu import DEFAULT_GENERATOR, GPU, HOST, Device, OnDevice, names_cuda
from .marks import settle

_Generator = torch.Generator
_SALT = 0x9E3779B9  # with the host's seed, the device's noise would repeat the host's weights and data


class _DeviceGenerator(_Generator):
    """`torch.Generator("cuda")` on a CPU."""

    device: Any = Device("cuda", 0)

    def manual_seed(self, seed: int) -> torch.Generator:
        return _Generator.manual_seed(self, seed ^ _SALT)

    def initial_seed(self) -> int:
        return _Generator.initial_seed(self) ^ _SALT

    def get_state(self) -> Tensor:
        return settle(_Generator.get_state(self), HOST)

    def set_state(self, new_state: Tensor) -> torch.Generator:
        if len(new_state) == len(DEFAULT_GENERATOR.get_state()):
            return _Generator.set_state(self, new_state)
        return _Generator.manual_seed(self, _seed_from(new_state))

    def __reduce__(self) -> Any:
        return _DeviceGenerator, (), _Generator.__reduce__(self)[2]


class _DefaultGenerators:
    __len__ = staticmethod(GPU.count)

    def __iter__(self) -> Iterator[torch.Generator]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> torch.Generator:
        GPU.place(index)  # home's is another object until home is chosen
        return GPU.generator(index)


def patch() -> None:
    if GPU.is_split:
        GPU.generator(-1).set_state(DEFAULT_GENERATOR.get_state())
        for module in torch, torch.random:
            module.default_generator = GPU.generator(-1)  # type: ignore[attr-defined]
            for_all(module, "get_rng_state", lambda: settle(GPU.generator(-1).get_state(), HOST))
    if GPU.real.type == "cpu":
        _seed_all(DEFAULT_GENERATOR.initial_seed())
        show(torch.cuda, {"default_generators": _DefaultGenerators()})

    functions: dict[str, Function] = {
        "manual_seed": lambda seed: _seed(int(seed)),
        "manual_seed_all": lambda seed: _seed_all(int(seed)),
        "seed": lambda: _seed(_Generator().seed()),
        "seed_all": lambda: _seed_all(_Generator().seed()),
        "initial_seed": _initial_seed,
        "get_rng_state": _get_state,
        "set_rng_state": _set_state,
        "get_rng_state_all": lambda: [_get_state(index) for index in range(GPU.count())],
        "set_rng_state_all": lambda new_states: nothing(*map(_set_state, new_states, count())),
    }
    for name, function in functions.items():
        for owner in torch.cuda, torch.cuda.random:
            for_all(owner, name, function)
    show(torch, {"Generator": stand_in(_Generator, _new_generator)})


def _seed(seed: int) -> None:
    if GPU.real.type == "cpu":
        GPU.generator(GPU.current).manual_seed(seed ^ _SALT)
    else:
        GPU.module.manual_seed(seed)


def _seed_all(seed: int) -> None:
    if GPU.real.type != "cpu":
        return getattr(GPU.module, "manual_seed_all", GPU.module.manual_seed)(seed)
    GPU.seed = seed ^ _SALT
    for generator in DEFAULT_GENERATOR, *(x for index, x in GPU.generators.items() if index >= 0):
        generator.manual_seed(GPU.seed)


def _initial_seed() -> int:
    if GPU.real.type == "cpu":
        return GPU.generator(GPU.current).initial_seed() ^ _SALT
    return getattr(GPU.module, "initial_seed", torch.initial_seed)()


def _get_state(device: Any = "cuda") -> Tensor:
    if GPU.real.type == "cpu":
        return settle(GPU.generator(GPU.index(device)).get_state(), HOST)
    return GPU.module.get_rng_state(GPU.bound(device) or GPU.real)


def _set_state(new_state: Tensor, device: Any = "cuda") -> None:
    if len(new_state) != len(_get_state(device)):
        with OnDevice(device):
            _seed(_seed_from(new_state))
    elif GPU.real.type == "cpu":
        GPU.generator(GPU.index(device)).set_state(new_state)
    elif GPU.indexed or GPU.index(device) == GPU.current:
        GPU.module.set_rng_state(new_state, GPU.bound(device) or GPU.real)


def _new_generator(device: Any = "cpu") -> torch.Generator:
    if not (GPU.is_split and names_cuda(device)):
        return _Generator(GPU.place(device))
    generator = _DeviceGenerator()
    generator.device = Device("cuda", GPU.index(device))
    return generator


def _seed_from(state: Tensor) -> int:
    """For a checkpoint that was saved on CUDA, where the state is a seed and an offset."""
    warnings.warn(f"{GPU.real} cannot continue CUDA's random stream, and starts one from its state", stacklevel=4)
    return sum(state.view(torch.int64).tolist()) % 2**63
