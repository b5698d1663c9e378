"""The GPU under test. In a rehearsal the CPU takes its place, and Triton's interpreter runs the kernels."""

import os

import torch

from flash_attn_compat._backends.triton import toolchain
from flash_attn_compat._core.attention.op import ATTENTION
from flash_attn_compat._tools.diagnostics.machine import devices

REHEARSAL = os.environ.get("TRITON_INTERPRET") == "1"
REHEARSED = toolchain.Gpu("sm_90", 1)
DEVICE = next((device for device in devices() if device.type in ("cuda", "xpu") and not REHEARSAL), torch.device("cpu"))


def backends():
    """Those that can run on it, without the reference."""
    if REHEARSAL:
        return ["triton"]
    names = [b.name for b in ATTENTION.backends[:-1] if b.serves(DEVICE.type) and not b.unavailable()]
    return [name for name in names if name != "triton" or toolchain.gpu(DEVICE).is_supported]


def processors():
    return (REHEARSED if REHEARSAL else toolchain.gpu(DEVICE)).processors


def is_usable():
    """After an illegal access, every later call to the driver fails."""
    try:
        torch.ones(1, device=DEVICE).item()
    except RuntimeError:
        return False
    return True


def captured(call):
    """The result of `call` in a CUDA graph, and a function that replays the graph."""
    result = call()  # compiles
    if REHEARSAL:
        return result, lambda: result.copy_(call())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return result, graph.replay
