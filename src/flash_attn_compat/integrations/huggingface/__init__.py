"""`attn_implementation="flash_attn_compat"` for transformers."""

import warnings


def register_transformers() -> None:
    """Add `attn_implementation="flash_attn_compat"` to transformers, and put Qwen3-Next on our gated delta rule."""
    from .. import qwen3_next
    from . import private

    private.serve_our_name()
    try:
        qwen3_next.register()
    except (ImportError, AttributeError) as error:  # no reason to deny every other model its attention
        warnings.warn(f"Qwen3-Next keeps transformers' own delta rule: {error}", RuntimeWarning, stacklevel=2)
