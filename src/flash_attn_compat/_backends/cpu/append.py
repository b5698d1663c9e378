"""The extension's append as a step of its own. An eager call appends inside attention's kernel instead."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.append.backend import Appended, Backend
from ..._core.attention import rotary
from ..._core.attention.new_tokens import lengths_after
from ..._core.attention.request import Facts, Request
from . import attention, extension


class Cpu(Backend):
    name, devices, dtypes = "cpu", attention.Cpu.devices, attention.Cpu.dtypes
    checks_appends = ignores_autocast = True

    def unavailable(self) -> str | None:
        return extension.load_error

    def kernel(self, facts: Facts) -> "Appender":
        return Appender(attention.Launcher(facts))


class Appender(NamedTuple):
    launcher: attention.Launcher

    def forward(self, request: Request) -> Appended:
        rotated = None if request.new.rotary_cos is None else request.q.new_empty(request.q.shape)
        self.launcher.launch(extension.kernels.append, request, rotated)
        return Appended(rotated, lengths_after(request))


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    extension.kernels.rotate(extension.instruction_set(), torch.get_num_threads(), x, cos, sin, bool(interleaved), out)
    return out


if extension.kernels:
    rotary.rotate_on_cpu = rotate
BACKEND = Cpu()
