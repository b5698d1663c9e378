"""The extension's append as a step of its own. An eager call appends inside attention's kernel instead."""

from ..._core.append.backend import Appended, Backend
from ..._core.attention.new_tokens import lengths_after
from ..._core.attention.request import Request
from . import attention, extension


class Cpu(Backend):
    name, devices, dtypes = "cpu", attention.Cpu.devices, attention.Cpu.dtypes

    def unavailable(self) -> str | None:
        return extension.load_error

    def forward(self, request: Request) -> Appended:
        rotated = None if request.new.rotary_cos is None else request.q.new_empty(request.q.shape)
        attention.Launcher(request).launch(extension.kernels.append, request, rotated)
        return Appended(rotated, lengths_after(request))


BACKEND = Cpu()
