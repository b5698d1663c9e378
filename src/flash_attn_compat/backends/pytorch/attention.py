"""Attention on PyTorch's own fused operators. This page chooses among them."""

from typing import NamedTuple

import torch

from ...core.attention.backend import Backend, Kernel
from ...core.attention.features import FEATURES, features_of
from ...core.attention.request import Facts
from . import decode, nvidia_efficient, nvidia_flash
from .operands import Operands
from .operators import CpuOperator, EfficientOperator, PublicOperator
from .packing import MAX_BATCH, can_gather
from .pieces import Pieces, Whole

_NEED_AN_LSE = ("lse", "sinks", "backward")
_NEED_PIECES = frozenset({"alibi", "attention_chunk", "seqused_q"})
_GPU_ALIGNMENT = 8


class Hardware(NamedTuple):
    family: str  # cpu, nvidia, rocm, or other: a device that has only the public function
    capability: tuple[int, int] = (0, 0)
    has_flash: bool = False


def hardware(device: torch.device, width: int) -> Hardware:
    if device.type != "cuda":
        return Hardware("cpu" if device.type == "cpu" else "other")
    if not torch.version.hip:
        capability = torch.cuda.get_device_capability(device) if torch.cuda.is_available() else (0, 0)
        return Hardware("nvidia", capability, torch.backends.cuda.is_flash_attention_available())
    if not torch.cuda.is_available():
        return Hardware("rocm")
    # Which cards and head sizes have a kernel changes with each release, so ask.
    x = torch.empty(1, 1, 8, width, dtype=torch.float16, device=device)
    fused = torch.backends.cuda.can_use_efficient_attention(
        torch.backends.cuda.SDPAParams(x, x, x, None, 0, False, False)
    )
    return Hardware("rocm" if fused else "other")


def _choose(facts: Facts) -> Kernel:
    width = max(facts.head_dim, facts.head_dim_v)
    aligned = width + -width % _GPU_ALIGNMENT
    family, capability, has_flash = hardware(facts.q.device, aligned)
    # A bias has the dtype of q, and 16 bits would round ALiBi's too much. Only Ampere brought bf16.
    promoted = facts.alibi_slopes is not None or (
        family == "nvidia" and capability < (8, 0) and facts.q.dtype == torch.bfloat16
    )
    dtype = facts.compute_dtype if promoted else facts.q.dtype
    if family == "cpu":
        return Whole.or_pieces(facts, CpuOperator(), Operands.of(facts, dtype, width, 1))
    if family == "other":
        return Pieces(PublicOperator(), Operands.of(facts, dtype, width, 1), has_lse=False)

    operands = Operands.of(facts, dtype, aligned, _GPU_ALIGNMENT)
    at_once = family == "nvidia" and facts.batch <= MAX_BATCH and _NEED_PIECES.isdisjoint(features_of(facts))
    if at_once and not (facts.needs_grad and facts.seqused_k is not None):  # neither backward operator takes lengths
        if has_flash and nvidia_flash.serves(facts, operands, capability):
            return nvidia_flash.Flash(facts, operands)
        if nvidia_efficient.serves(facts) and can_gather(facts):
            return nvidia_efficient.Efficient(facts, operands)
    return Whole.or_pieces(facts, EfficientOperator(facts.deterministic), operands)


class PyTorch(Backend):
    name = "torch"
    devices = ("cpu", "cuda", "mps", "xpu")
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    features = frozenset({
        "varlen", "causal", "window", "attention_chunk", "gqa", "head_dim_v", "alibi", "sinks", "dropout", "lse",
        "backward", "deterministic", "seqused_q", "seqused_k", "leftpad", "batch_idx", "paged",
    })  # fmt: skip
    verified = (
        "Ran on the CPU against a float64 oracle. Its CUDA and ROCm calls were bound to PyTorch's operator schemas and "
        "ran over CPU stand-ins; its MPS and XPU path ran on the CPU. It has not run on an accelerator."
    )

    def declines(self, facts: Facts) -> list[str]:
        reasons, kernel, device = super().declines(facts), _choose(facts), facts.q.device.type
        if isinstance(kernel, Pieces):
            if facts.dropout_p:
                reasons.append(
                    "dropout needs an NVIDIA GPU, and a call that one of PyTorch's operators takes whole: no ALiBi, "
                    "and for varlen or a window, fp16 or bf16 on Ampere or later"
                )
            if not kernel.has_lse:
                reasons += [
                    f"{FEATURES[name].title} needs an LSE, which PyTorch's kernel on {device} does not give"
                    for name in _NEED_AN_LSE
                    if FEATURES[name].used_by(facts)
                ]
        return reasons

    def kernel(self, facts: Facts) -> Kernel:
        kernel = _choose(facts)
        if decode.serves(facts) and not isinstance(kernel, nvidia_flash.Flash):
            return decode.GroupsAsQueries(_choose(decode.folded(facts)), kernel)
        return kernel


BACKEND = PyTorch()
