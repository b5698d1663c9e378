"""Appending to a KV cache: its checks, and the step before attention that writes."""
