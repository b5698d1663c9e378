"""flash-attn's building blocks for transformers."""
