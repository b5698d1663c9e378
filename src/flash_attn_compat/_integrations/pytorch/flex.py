"""What PyTorch's `flex_attention` does once it is replaced."""

from typing import Any

import torch

from ...pytorch import _flex

_MOST_PAIRS = 8192**2  # one graph needs the whole mask, and beyond this PyTorch's compiled kernel may be the faster


def flex_attention(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    ours = _flex.serves(query, key, value, *args, **kwargs) and query.is_cpu
    if ours and _flex.needs_one_graph() and not (query.requires_grad or key.requires_grad or value.requires_grad):
        exporting = getattr(torch.compiler, "is_exporting", bool)()
        ours = not exporting and query.shape[2] * key.shape[2] <= _MOST_PAIRS
    own = _flex.flex._own_flex_attention  # type: ignore[attr-defined]
    return (_flex.attend if ours else own)(query, key, value, *args, **kwargs)
