"""Our C++ vector kernels, in backends/cpu/csrc/delta_rule*.h. The backward pass is vanilla's."""

import torch

from ...core.attention.sequences import read_offsets
from ...core.delta_rule.backend import FEATURES, Backend
from ...core.delta_rule.request import Request, Result
from ..vanilla import delta_rule as vanilla
from . import extension


class Cpu(Backend):
    name = "cpu"
    devices = ("cpu",)
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    features = frozenset(FEATURES)
    verified = (
        "The four x86 builds ran natively against the float64 recurrence, and the Arm build under emulation. "
        "Its backward is vanilla's."
    )
    backward = staticmethod(vanilla.backward)

    def unavailable(self) -> str | None:
        return extension.load_error

    def forward(self, request: Request) -> Result:
        offsets = [] if request.cu_seqlens is None else read_offsets("cu_seqlens", request.cu_seqlens, request.seqlen)
        out = request.v.new_empty(request.v.shape)
        if offsets and offsets[-1] < request.seqlen:
            out[:, offsets[-1] :] = 0
        state = out.new_empty(request.state_shape, dtype=torch.float32) if request.output_final_state else None
        extension.kernels.delta_rule(extension.instruction_set(), torch.get_num_threads(), request, offsets, out, state)
        return Result(out, state)


BACKEND = Cpu()
