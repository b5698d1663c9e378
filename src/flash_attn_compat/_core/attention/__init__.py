"""Softmax attention: its request, checks, masking, gradients and cache writes."""
