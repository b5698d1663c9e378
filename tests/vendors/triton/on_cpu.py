"""The triton backend on CPU tensors, as if they were on a GPU of our choice."""

from flash_attn_compat._backends.triton import attention, launch, toolchain
from flash_attn_compat._core.attention.op import ATTENTION


def pretend(monkeypatch, gpu, launcher):
    """`launcher(kernel, grid, arguments, options)` takes the place of a launch. Call `ATTENTION.forget_plans` after."""
    monkeypatch.setattr(attention.BACKEND, "devices", ("cpu",))
    monkeypatch.setattr(toolchain, "missing", lambda: None)
    monkeypatch.setattr(toolchain, "gpu", lambda device: gpu)
    monkeypatch.setattr(
        launch, "launch", lambda kernel, grid, _, *arguments, **options: launcher(kernel, grid, arguments, options)
    )
    ATTENTION.forget_plans()
