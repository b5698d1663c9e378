"""Plain PyTorch and einops: the readable definition of each operator."""
