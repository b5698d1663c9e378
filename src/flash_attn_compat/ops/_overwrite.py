"""Writing in place wherever upstream's kernels do, without misleading autograd as they can."""

from contextlib import suppress

import torch
from torch import Tensor

from .._core.dispatch import torch_private


def overwrite(x: Tensor, values: Tensor) -> Tensor:
    """Copy values into x. Returns x, or `values` if only they carry the gradient.

    Autograd records the write where PyTorch allows one. Whatever saved x for a backward pass then raises.
    """
    compiling, owner = torch.compiler.is_compiling(), x if x._base is None else x._base
    if not compiling and torch_private.has_dispatch_mode():
        torch_private.spare_checkpoint_cache(x)
    if owner.requires_grad and values.requires_grad and not owner.is_leaf:
        with suppress(RuntimeError):  # x is one of several views, as from `unbind`
            return x.copy_(values)
    if x is owner or not owner.requires_grad or compiling or torch_private.in_func_transform():
        with torch.no_grad():
            x.copy_(values)
    # A new version would make PyTorch refuse the owner's other views, so these writes are hidden.
    elif not values.requires_grad:
        x.data.copy_(values)
    else:
        _refuse_if_discarded(x, values)
        if _may_be_recomputed():
            return values
        memory = x.data
        original = memory.clone()
        memory.copy_(values.detach())

        def take_back(_: Tensor) -> None:
            memory.copy_(original)

        values.register_hook(take_back)  # before the backward pass reaches whatever saved x
    return values if values.requires_grad else x


def _refuse_if_discarded(x: Tensor, values: Tensor) -> None:
    """A gradient that reaches x, and none that reaches `values`, has skipped the operation that made them."""
    reached: list[bool] = []

    def check(gradient: Tensor | None) -> None:
        if gradient is not None and not reached:
            raise RuntimeError(
                "autograd cannot record an in-place write to a view of a leaf, or to an output of split or unbind; "
                "go on with the tensor that the call returns, or pass a clone"
            )

    values.register_hook(lambda _: reached.append(True))
    x.register_hook(check)


def _may_be_recomputed() -> bool:
    """Checkpointing works through hooks on saved tensors, which cannot be disabled while there are any."""
    with suppress(RuntimeError), torch.autograd.graph.disable_saved_tensors_hooks(""):
        return False
    return True
