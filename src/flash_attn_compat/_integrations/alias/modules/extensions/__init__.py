"""The optional CUDA extensions in flash-attn's repository, in plain PyTorch.

Projects that copied flash-attn's autograd functions import these by name. Like the originals, they record nothing for
autograd.
"""
