"""diffusers' varlen backends count the keys that a mask keeps, and then take that many from the start."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from ..after_import import after_import

_BACKENDS = ("flash_varlen", "_flash_varlen_3", "sage_varlen")


def correct_diffusers_masks() -> None:
    after_import("diffusers.models.attention_dispatch", _correct)


def _correct(dispatch: Any) -> None:
    backends = getattr(getattr(dispatch, "_AttentionBackendRegistry", None), "_backends", {})
    for name in _BACKENDS:
        if name in backends and hasattr(dispatch, "_normalize_attn_mask"):
            backends[name] = _with_kept_keys_first(backends[name], dispatch._normalize_attn_mask)


def _with_kept_keys_first(attend: Callable[..., Any], to_key_mask: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(attend)
    def corrected(query: Any, key: Any, value: Any, attn_mask: Any = None, **options: Any) -> Any:
        if attn_mask is not None and not (attn_mask.dtype.is_floating_point or attn_mask.all()):
            kept = to_key_mask(attn_mask, *key.shape[:2])
            by_position = options.get("is_causal") or tuple(options.get("window_size", ())) not in ((), (-1, -1))
            if by_position or (attn_mask.dim() > 2 and (attn_mask.movedim(0, -2) != kept).any()):
                raise ValueError(
                    "diffusers' varlen backends take only an attn_mask that is the same for every query and head, "
                    "without is_causal or a window; use its native backend"
                )
            attn_mask, order = kept.sort(dim=1, descending=True, stable=True)
            key, value = (x.take_along_dim(order[..., None, None], 1) for x in (key, value))
        return attend(query=query, key=key, value=value, attn_mask=attn_mask, **options)

    return corrected
