"""transformers: our own `attn_implementation`, and its flash attention under the alias."""


def register_transformers() -> None:
    """Add `attn_implementation="flash_attn_compat"` to transformers. Under it Qwen3-Next uses our delta rule too."""
    from . import private, qwen3_next

    private.serve_our_name()
    qwen3_next.register()
