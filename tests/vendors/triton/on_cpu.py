"""The triton backend on CPU tensors, as if they were on a GPU of our choice."""

from contextlib import nullcontext

import torch

from flash_attn_compat._backends.cpu import append as cpu_append
from flash_attn_compat._backends.triton import append, attention, script, toolchain
from flash_attn_compat._core.append.op import APPEND
from flash_attn_compat._core.attention.op import ATTENTION


def pretend(monkeypatch, gpu, bind=script.bind):
    """`bind(kernel, grid, arguments, options)` takes the place of compiling a kernel. Call `forget` afterwards."""
    for backend in attention.BACKEND, append.BACKEND:
        monkeypatch.setattr(backend, "devices", ("cpu",))
    monkeypatch.setattr(cpu_append.BACKEND, "devices", ())
    monkeypatch.setattr(toolchain, "missing", lambda: None)
    monkeypatch.setattr(toolchain, "gpu", lambda device: gpu)
    monkeypatch.setattr(toolchain, "failures", {})
    monkeypatch.setattr(torch.cpu, "device", nullcontext, raising=False)
    monkeypatch.setattr(script, "bind", bind)
    forget()


def forget():
    ATTENTION.forget_plans()
    APPEND.forget_plans()
