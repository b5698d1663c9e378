"""Our own Triton kernels, for NVIDIA, AMD and Intel GPUs."""
