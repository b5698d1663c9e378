"""PyTorch's own fused operators."""
