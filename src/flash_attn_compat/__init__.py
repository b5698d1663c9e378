"""flash-attn's API on every device."""

import sys as _sys

from ._integrations.installation import install
from ._integrations.installation import is_our_command as _is_our_command

if _is_our_command() and _sys.argv[1:2] == ["run"]:  # it only starts another program, so it does not wait for torch
    from . import __main__  # noqa: F401  This does not return.

from . import _backends  # noqa: F401  Importing it registers the backends with the core.
from ._core.dispatch.router import explain, use_backend
from ._integrations.transformers import register_transformers
from ._tools.diagnostics.verification import VerificationError, verify
from .flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from .pytorch import flex_attention, scaled_dot_product_attention
from .quantization import dequantize_kv, quantize_kv

__all__ = [
    "VerificationError",
    "dequantize_kv",
    "explain",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "flex_attention",
    "install",
    "quantize_kv",
    "register_transformers",
    "scaled_dot_product_attention",
    "use_backend",
    "verify",
]


def __getattr__(name: str) -> type:
    if name != "KVCache":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._integrations.transformers.cache import KVCache  # here, because its base class is transformers'

    return KVCache
