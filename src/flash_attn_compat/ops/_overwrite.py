"""Writing in place wherever upstream's kernels do, without misleading autograd as they can."""

from contextlib import suppress

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._core.dispatch import torch_private
from .._core.dispatch.tensors import is_capturing, runs_eagerly
from ._blocks import has_values

_UNRECORDED = "autograd cannot record an in-place write to a leaf, or to an output of split or unbind"
_hooks = WeakIdKeyDictionary()  # for each owner, by the part of it that was overwritten


def watched(x: Tensor) -> Tensor:
    """What to compute x's new values from. A leaf's gradient must come through them."""
    if not (x.requires_grad and torch.is_grad_enabled() and runs_eagerly([x]) and x.is_leaf):
        return x
    source = x.view_as(x)
    _refuse_other_uses(source, x)
    return source


def overwrite(x: Tensor, values: Tensor) -> Tensor:
    """Copy values into x. Returns x, or `values` if only they carry the gradient.

    Autograd records the write where PyTorch allows one. Whatever saved x for a backward pass then raises.
    """
    compiling, owner = torch.compiler.is_compiling(), x if x._base is None else x._base
    torch_private.guard_offsets(x)
    if not compiling and torch_private.has_dispatch_mode():
        torch_private.spare_checkpoint_cache(x)
    if owner.requires_grad and values.requires_grad:
        if not owner.is_leaf:
            with suppress(RuntimeError):  # x is one of several views, as from `unbind`
                return x.copy_(values)
        elif not compiling and torch_private.in_backward() and not _may_be_recomputed():  # a reentrant checkpoint
            raise RuntimeError("a checkpoint's input would be overwritten a second time; pass a clone")
    if x is owner or not owner.requires_grad or compiling or torch_private.in_func_transform():
        with torch.no_grad():
            x.copy_(values)
        return values if values.requires_grad else x
    # A new version would make PyTorch refuse the owner's other views, so these writes are hidden.
    if values.requires_grad:
        _take_over(x, owner, values)
    else:
        x.data.copy_(values)
    return x


def _take_over(x: Tensor, owner: Tensor, values: Tensor) -> None:
    """The object x becomes `values`, history included. The memory that it viewed holds them until the backward pass."""
    view = values.view_as(values)
    try:
        torch.utils.swap_tensors(x, view)
    except RuntimeError as error:
        raise RuntimeError(f"{_UNRECORDED}, and a backward pass needs this one; pass a clone") from error
    _refuse_other_uses(view, owner)
    if not _may_be_recomputed():
        memory = view.data
        original = memory.clone()
        memory.copy_(values.detach())

        def take_back(_: Tensor) -> None:
            memory.copy_(original)

        values.register_hook(take_back)  # before the backward pass reaches whatever saved the owner


def _refuse_other_uses(view: Tensor, owner: Tensor) -> None:
    """A gradient that reaches the view's part of its owner by another way may have skipped the write."""
    if torch_private.in_backward() and _may_be_recomputed():  # this graph is not the one in use
        return
    whole = owner.shape, owner.stride()
    part = (view.shape, view.stride(), view.storage_offset() - owner.storage_offset())
    through_view: list[Tensor | None] = [None]

    def check(gradient: Tensor | None) -> None:
        hook.remove()  # second derivatives rightly take other ways
        expected = through_view.pop()
        if gradient is not None and has_values(gradient) and not is_capturing(gradient.device):
            found = gradient.new_empty_strided(*whole).copy_(gradient.detach()).as_strided(*part)
            if ((found if expected is None else found - expected).abs() > 0).any():
                raise RuntimeError(f"{_UNRECORDED}; use only the tensor that the call returns, or pass a clone")

    view.register_hook(lambda gradient: through_view.append(gradient) if through_view else None)
    hook, hooks = owner.register_hook(check), _hooks.setdefault(owner, {})
    if part in hooks:  # a leaf outlives its graphs, some of which have no backward pass
        hooks[part].remove()
    hooks[part] = hook


def _may_be_recomputed() -> bool:
    """Checkpointing works through hooks on saved tensors, which cannot be disabled while there are any."""
    with suppress(RuntimeError), torch.autograd.graph.disable_saved_tensors_hooks(""):
        return False
    return True
