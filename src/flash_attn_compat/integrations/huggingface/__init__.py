"""`attn_implementation="flash_attn_compat"` for transformers."""


def register_transformers() -> None:
    """Add `attn_implementation="flash_attn_compat"` to transformers. Models use it only when asked to."""
    from . import private

    private.serve_our_name()
