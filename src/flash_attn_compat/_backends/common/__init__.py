"""What the adapters of vendors' kernels have in common."""
