"""`python -m flash_attn_compat bench`: our kernels beside their peers."""
