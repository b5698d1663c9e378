"""flash-attn's operators other than attention, in plain PyTorch."""
