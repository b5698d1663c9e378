"""The real flash-attn, in each of its generations."""
