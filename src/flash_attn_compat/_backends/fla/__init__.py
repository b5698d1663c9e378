"""flash-linear-attention's Triton kernels."""
