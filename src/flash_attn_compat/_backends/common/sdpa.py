"""What PyTorch's `scaled_dot_product_attention` would do with a call. No route should be slower than that."""

from typing import Any

import torch
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from ..._core.attention.features import features_of, has_tensor_masks
from ..._core.attention.request import AnyCall

_PLAIN = frozenset({"causal", "gqa", "head_dim_v", "sinks", "lse", "backward", "deterministic"})
CUDNN_OPERATORS = "_scaled_dot_product_cudnn_attention", "_scaled_dot_product_cudnn_attention_backward"


def settings() -> tuple[bool, ...]:
    """Which kernels SDPA may use now, as `sdpa_kernel` sets them: cuDNN, flash and efficient."""
    return cuda.cudnn_sdp_enabled(), cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled()


def has_operators(*names: str) -> bool:
    """PyTorch's fused operators are private, so any release may drop or rename one."""
    return all(hasattr(torch.ops.aten, name) for name in names)


def needs_bias(call: AnyCall) -> bool:
    """Whatever its lengths are."""
    return call.scores.alibi_slopes is not None or has_tensor_masks(call)


def is_causal(call: AnyCall, seqlen_q: int, seqlen_k: int) -> bool | None:
    """The `is_causal` that gives a sequence of these lengths its mask, or None. SDPA aligns it to the top left."""
    if call.mask.window_left >= 0 or call.mask.attention_chunk or needs_bias(call):
        return None
    if call.mask.window_right < 0 or seqlen_q == 1:
        return False
    return True if call.mask.window_right == 0 and seqlen_q == seqlen_k else None


def is_plain(facts: AnyCall) -> bool:
    """Whether SDPA takes the call whole, with no mask tensor."""
    return _PLAIN.issuperset(features_of(facts)) and is_causal(facts, facts.seqlen_q, facts.seqlen_k) is not None


def chooses_cudnn(facts: AnyCall) -> bool:
    """Decoding is left out: cuDNN builds a graph for each new length."""
    if not is_plain(facts) or facts.seqlen_q == 1 or facts.layout.from_cache or facts.options.deterministic:
        return False
    # Before 2.9, SDPA does not prefer cuDNN, and the operator's LSE has another shape.
    if torch.__version__ < "2.9" or not has_operators("_fused_sdp_choice", *CUDNN_OPERATORS):
        return False
    return preferred_kernel(facts) == SDPBackend.CUDNN_ATTENTION


def preferred_kernel(facts: AnyCall) -> SDPBackend | None:
    """SDPA's choice for a plain call that cuDNN could take. For another call, asking may raise."""
    with torch.enable_grad():
        *tensors, causal, gqa = arguments = _arguments(facts)
        if not cuda.can_use_cudnn_attention(cuda.SDPAParams(*arguments)):
            return None
        return SDPBackend(torch.ops.aten._fused_sdp_choice(*tensors, causal, enable_gqa=gqa))


def has_flash_kernel(facts: AnyCall) -> bool:
    """For a plain call. The cards and head sizes that have one change with each release, so PyTorch is asked."""
    with torch.enable_grad():
        return cuda.can_use_flash_attention(cuda.SDPAParams(*_arguments(facts)))


def _arguments(facts: AnyCall) -> tuple[Any, ...]:
    """q, k and v, which hold one row of memory each, then the mask, dropout_p, is_causal and enable_gqa."""
    tensors = [
        torch.empty(x.shape[-1], dtype=x.dtype, device=x.device).expand(x.shape).transpose(1, 2).detach()
        for x in (facts.q, facts.k, facts.v)
    ]
    tensors[0].requires_grad_(facts.options.needs_grad)
    return *tensors, None, 0.0, bool(is_causal(facts, facts.seqlen_q, facts.seqlen_k)), facts.heads != facts.heads_k
