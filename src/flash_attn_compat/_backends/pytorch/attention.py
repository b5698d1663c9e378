"""Attention on PyTorch's own fused operators. This page chooses among them."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.attention import backend
from ..._core.attention.features import FEATURES, features_of
from ..._core.attention.request import AnyCall, Facts, Gradients, Request, Result
from ..._core.dispatch.first_use import on_untried_gpus
from ..common import sdpa
from ..common.results import finished, finished_gradients, reads_lse
from ..common.tensors import VECTOR_BYTES, round_up
from . import cudnn, decode, mps, nvidia_efficient, nvidia_flash, operators
from .operands import Method, Operands
from .packing import MAX_BATCH
from .pieces import MAX_SCORES, Pieces, Whole
from .products import Products

_NEED_AN_LSE = ("lse", "sinks", "backward")
_NEED_PIECES = frozenset({"attention_chunk", "seqused_q"})
_XPU_CHANNELS = 64  # its flash kernel takes multiples of this


class Hardware(NamedTuple):
    family: str  # cpu, nvidia, rocm, xpu, mps, or other: a device that has only the public function
    capability: tuple[int, int] = (0, 0)
    has_flash: bool = False


def hardware(device: torch.device, width: int) -> Hardware:
    if device.type != "cuda":
        known = device.type in ("cpu", "mps") or (device.type == "xpu" and torch.__version__ >= "2.7")
        return Hardware(device.type if known else "other")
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


def _machine(facts: Facts) -> Hardware:
    return hardware(facts.q.device, round_up(max(facts.head_dim, facts.head_dim_v), 8))


def _choose(facts: Facts) -> Method:
    """With GQA, an operator that has none can still decode without repeating the cache."""
    method = _method(facts)
    if decode.serves(facts) and not method.takes_groups:
        return decode.GroupsAsQueries(_method(decode.folded(facts)), method)
    return method


def _method(facts: Facts) -> Method:
    machine, width = _machine(facts), max(facts.head_dim, facts.head_dim_v)
    if machine.family == "mps":
        return mps.method(facts)
    # Only Ampere brought bf16.
    lacks_dtype = machine.family == "nvidia" and machine.capability < (8, 0) and facts.q.dtype == torch.bfloat16
    # Without MKL, the CPU operator of older releases rounds its scores to 16 bits.
    rounds_scores = machine.family == "cpu" and torch.__version__ < "2.8" and not torch.backends.mkl.is_available()
    bias = facts.scores.attn_bias  # the operators take it in the dtype of q
    rounds_bias = facts.scores.alibi_slopes is not None or (bias is not None and bias.dtype != facts.q.dtype)
    dtype = facts.compute_dtype if lacks_dtype or rounds_scores or rounds_bias else facts.q.dtype
    as_given, for_gpu = Operands(dtype, width, 1), Operands(dtype, round_up(width, 8), VECTOR_BYTES)
    plain = sdpa.is_plain(facts) and facts.batch <= MAX_BATCH

    if machine.family == "nvidia" and (method := _on_nvidia(facts, machine, for_gpu)):
        return method
    if machine.family == "xpu" and plain and not reads_lse(facts):
        return Whole(operators.Public(has_kernel=True), as_given)
    if machine.family in ("rocm", "xpu") and plain and operators.Flash.exists() and sdpa.has_flash_kernel(facts):
        on_xpu = machine.family == "xpu"
        operands = for_gpu._replace(width=round_up(width, _XPU_CHANNELS)) if on_xpu else for_gpu
        if not (facts.options.needs_grad and facts.options.deterministic):
            return Whole(operators.Flash(contiguous=on_xpu), operands)
    if machine.family in ("nvidia", "rocm") and operators.Efficient.exists():
        return (Whole if plain else Pieces)(operators.Efficient(facts.options.deterministic), for_gpu)
    if machine.family == "cpu" and operators.Cpu.exists():
        return (Whole if plain else Pieces)(operators.Cpu(), as_given)
    return (Whole if plain and _is_small(facts) else Pieces)(operators.Public(has_kernel=False), as_given)


def _on_nvidia(facts: Facts, machine: Hardware, operands: Operands) -> Method | None:
    """The operators that take a whole call at once."""
    if facts.batch > MAX_BATCH or sdpa.needs_bias(facts) or not _NEED_PIECES.isdisjoint(features_of(facts)):
        return None
    if facts.options.needs_grad and facts.layout.seqused_k is not None:  # no backward operator takes lengths
        return None
    usual: Method | None = nvidia_efficient.Efficient(operands) if nvidia_efficient.serves(facts) else None
    if machine.has_flash and nvidia_flash.serves(facts, operands, machine.capability):
        usual = nvidia_flash.Flash(operands)
    return cudnn.method(usual, operands) if sdpa.chooses_cudnn(facts) else usual


def _is_small(call: AnyCall) -> bool:
    return call.batch * call.heads * call.seqlen_q * call.seqlen_k <= MAX_SCORES


@dataclass(frozen=True)
class Kernel(backend.Kernel):
    method: Method

    def forward(self, request: Request) -> Result:
        call = _with_positive_scale(request)
        return finished(request, *self.method.forward(call))

    def backward(self, request: Request, out: Tensor, lse: Tensor, dout: Tensor) -> Gradients:
        call = _with_positive_scale(request)
        method = self.method
        if isinstance(method, (Whole, Pieces)) and isinstance(method.operator, operators.Cpu) and _is_large(lse):
            method = Pieces(Products(), method.operands)
        dq, *others = method.backward(call, out, lse, dout)
        dq = dq if call is request else dq * (request.scores.softmax_scale / call.scores.softmax_scale)
        return finished_gradients(request, dq, *others)


def _is_large(lse: Tensor) -> bool:
    """Such an LSE has lost its fraction, so the operator's weights, exp(score - lse), would not add up to 1."""
    return bool((lse.nan_to_num(0, 0, 0).abs() > 256).any())


def _with_positive_scale(request: Request) -> Request:
    """Kernels scale scores that are already masked to -inf, so the sign goes into q."""
    if request.scores.softmax_scale > 0:
        return request
    scale = -request.scores.softmax_scale or 1.0
    return request._replace(q=request.q * (request.scores.softmax_scale / scale), softmax_scale=scale)


class PyTorch(backend.Backend):
    name = "torch"
    devices = ("cpu", "cuda", "mps", "xpu")
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    features = frozenset({
        "varlen", "causal", "window", "attention_chunk", "gqa", "head_dim_v", "alibi", "sinks", "dropout", "lse",
        "backward", "deterministic", "seqused_q", "seqused_k", "leftpad", "batch_idx", "paged",
        "attn_mask", "attn_bias", "bias_grad", "key_ranges", "tree_mask",
    })  # fmt: skip
    verified = (
        "Ran on the CPU against a float64 oracle. Its CUDA, ROCm, XPU and MPS calls were bound to PyTorch's "
        "operator schemas and ran over CPU stand-ins. It has not run on an accelerator."
    )
    unproven = on_untried_gpus

    def declines(self, facts: Facts) -> list[str]:
        reasons, method = super().declines(facts), _choose(facts)
        if facts.scores.dropout_p and not method.has_dropout:
            reasons.append(
                "dropout needs an NVIDIA GPU, and a call that one of PyTorch's operators takes whole: no ALiBi or "
                "mask tensor, and for varlen or a window, fp16 or bf16 on Ampere or later"
            )
        if facts.options.needs_grad and facts.options.deterministic and _machine(facts).family == "rocm":
            reasons.append("PyTorch's kernels on ROCm have no switch for a deterministic backward pass")
        if not method.has_lse:
            reasons += [
                f"{FEATURES[name].title} needs an LSE, which PyTorch's kernel on {facts.q.device.type} does not give"
                for name in _NEED_AN_LSE
                if FEATURES[name].used_by(facts)
            ]
        return reasons

    def would_rather_not(self, facts: Facts) -> list[str]:
        return [] if _choose(facts).is_direct(facts) else ["it would copy or cut up this call"]

    def regime(self, request: AnyCall) -> Hashable:
        queries, keys = request.seqlen_q, request.seqlen_k
        lengths = queries == 1, request.q.shape[-3] == 1, keys == 1, queries == keys, queries > keys
        sizes = _is_small(request), mps.decodes(request), nvidia_efficient.is_compact(request)
        return lengths, sizes, sdpa.settings()

    def details(self, facts: Facts | None = None) -> list[str]:
        return [] if facts is None else [_choose(facts).title]

    def kernel(self, facts: Facts) -> Kernel:
        return Kernel(_choose(facts))


BACKEND = PyTorch()
