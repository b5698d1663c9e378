"""`vllm_flash_attn`: vLLM's build of flash-attn as a package of its own, which small serving engines import."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .... import flash_attn_interface, vllm
from ...._core.mirror.earlier_releases import earlier_order

__version__ = "2.6.2"  # the last release on PyPI

_PYPI_ORDER = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k dropout_p softmax_scale causal window_size"


def _pypi_order(fourth: Any, *others: Any) -> Sequence[str] | None:
    """The releases on PyPI take the offsets first. Builds from later sources take max_seqlen_q first."""
    return _PYPI_ORDER.split() if isinstance(fourth, Tensor) and fourth.numel() > 1 else None


globals().update({name: getattr(flash_attn_interface, name) for name in flash_attn_interface.__all__})
globals().update({name: getattr(vllm, name) for name in vllm.__all__})
flash_attn_varlen_func = earlier_order(_pypi_order)(vllm.flash_attn_varlen_func)
