"""Upstream's module path. Nothing here needs Triton."""
