"""Our TileLang kernels for block-sparse attention on NVIDIA GPUs."""
