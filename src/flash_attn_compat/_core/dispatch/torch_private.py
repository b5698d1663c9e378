"""Every private name of PyTorch that this package uses, with the reason and with what happens if it disappears.

A missing name never breaks the import. Where the question is whether a call may skip the dispatcher, the fallback
answer is no, which is slower and always right.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch.autograd import forward_ad

missing: list[str] = []


def _find(path: str, fallback: Any) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        missing.append(path)
        return fallback


def _public_fp32_precision(device: str, operator: str) -> str:
    """Since PyTorch 2.9 each device has a setting, and asking for the common one raises if they differ."""
    own = getattr(getattr(torch.backends, device), operator, None)
    return own.fp32_precision if own else torch.get_float32_matmul_precision()


def _assume_so(*arguments: Any) -> bool:
    return True


# A dispatch mode, such as fake tensors or the FLOP counter, sees only the calls that go through an operator.
has_dispatch_mode: Callable[[], int] = _find("_C._len_torch_dispatch_stack", _assume_so)
# `make_fx(pre_dispatch=True)` keeps its mode on another stack. It also sets a function mode, which is quicker to see.
has_function_mode: Callable[[], int] = _find("_C._len_torch_function_stack", _assume_so)
has_pre_dispatch_mode: Callable[[], int] = _find("_ops._len_torch_dispatch_stack_pre_dispatch", _assume_so)
# The tensors of torch.func look plain, and have no memory.
in_func_transform: Callable[[], bool] = _find("_C._are_functorch_transforms_active", _assume_so)
# Autograd stands in for zeros with a tensor that has no memory either.
is_zero_tensor: Callable[[torch.Tensor], bool]
is_zero_tensor = _find("Tensor._is_zerotensor", lambda x: x.is_cpu and x.numel() > 0 and x.data_ptr() == 0)
# With no profiler running, the public class still takes as long as a small kernel.
profiler_range: Callable[[str], AbstractContextManager[Any]]
profiler_range = _find("_C._profiler._RecordFunctionFast", torch.profiler.record_function)
# PyTorch's thread pool is found through this library. Without it, the CPU kernels use a pool of their own.
library_path: str | None = _find("_C.__file__", None)
# The only check of a tensor's value that a compiled graph can hold. Without it, such a graph skips the check.
assert_in_graph: Callable[[torch.Tensor, str], None] = _find("_assert_async", lambda condition, message: None)
# The public attribute takes five times as long.
fp32_precision: Callable[[str, str], str] = _find("_C._get_fp32_precision_getter", _public_fp32_precision)
# TorchScript is being removed, and nothing can be traced by a release without it.
is_jit_tracing: Callable[[], bool] = getattr(getattr(torch, "jit", None), "is_tracing", lambda: False)
# Lets a tensor subclass see operators only. Without it, the subclass also wraps their results.
no_torch_function: Any = _find("_C._disabled_torch_function_impl", torch.Tensor.__torch_function__)

_dispatch_modes = _find("utils._python_dispatch._get_current_dispatch_mode_stack", list)
_without_dispatch_modes = _find("utils._python_dispatch._disable_current_modes", suppress)
_graph_task = _find("_C._current_graph_task_id", lambda: -1)
_leaves = _find("utils._pytree.tree_leaves", lambda tree: [])
_has_dual_level = _find("autograd.forward_ad._current_level", None) is not None
_exclude_dispatch_key = _find("_C._SetExcludeDispatchKeyGuard", None)
_autograd_key = _find("_C.DispatchKey.AutogradFunctionality", None)


def in_forward_mode() -> bool:
    """Whether a tensor may carry a tangent. The public way is to ask each tensor."""
    return not _has_dual_level or forward_ad._current_level >= 0


def in_backward() -> bool:
    """Whether autograd runs this code, as it does a checkpoint's recomputation. If that is unknown, no."""
    return bool(_graph_task() != -1)


def flop_formulas() -> list[dict[Any, Any]]:
    """Each running FlopCounterMode's table of formulas. Registering one in public would import Triton with us."""
    tables = (getattr(getattr(mode, "counter", mode), "flop_registry", None) for mode in _dispatch_modes())
    return [table for table in tables if table is not None]


def spare_checkpoint_cache(x: torch.Tensor) -> None:
    """Selective checkpointing gets its own copy of what it kept in x's memory, which is about to be overwritten."""
    for mode in _dispatch_modes():
        for kept in _leaves(getattr(mode, "storage", None)):
            if type(getattr(kept, "val", None)) is torch.Tensor and kept.val.untyped_storage() is x.untyped_storage():
                with _without_dispatch_modes():
                    kept.val = kept.val.clone()
                kept.version = kept.val._version


def autograd_inside_operator() -> AbstractContextManager[Any] | None:
    """Lets autograd record below the dispatcher, to differentiate a vendor's function. None if it cannot."""
    return None if None in (_exclude_dispatch_key, _autograd_key) else _exclude_dispatch_key(_autograd_key, False)


def argument_names(operator: Any) -> frozenset[str]:
    """They tell a vendor's releases apart. With none, a backend declines the calls that need one."""
    return frozenset(argument.name for argument in getattr(getattr(operator, "_schema", None), "arguments", ()))


def without_dispatch(function: Callable[..., Any]) -> Callable[..., Any]:
    """The Python function inside a vendor's custom operator, which would otherwise be dispatched a second time."""
    return getattr(function, "_init_fn", function)


def serve_func_transforms(library: torch.library.Library, operator: Any, apply: Callable[..., Any]) -> None:
    """torch.func accepts an autograd function only above all its transforms, which is where this dispatch key lies.

    Wrapping the operator in the function instead would be lost on export. Without the key, torch.func raises.
    """
    try:
        library.impl(operator, apply, "FuncTorchDynamicLayerFrontMode")
    except RuntimeError:
        missing.append("FuncTorchDynamicLayerFrontMode")


@cache
def keep_symbolic_offsets() -> None:
    """Inductor has no rule for a view's symbolic offset, and takes it for 0: a write to kv[1] would land in kv[0]."""
    with suppress(ImportError):
        from torch._inductor.lowering import register_lowering
        from torch._inductor.virtualized import V

        @register_lowering(torch.ops.aten.sym_storage_offset.default, type_promotion_kind=None)
        def offset(view: Any) -> Any:
            traced = V.graph.current_node.meta["val"]
            return traced.node.expr if isinstance(traced, torch.SymInt) else traced


def may_break_graph() -> bool:
    """While Dynamo traces: whether it was called without `fullgraph=True`. If that is unknown, no."""
    try:
        tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
        return not (tracer.one_graph or getattr(tracer, "error_on_graph_break", False))
    except AttributeError:
        return False


def guard_offsets(written: torch.Tensor) -> None:
    """Under Dynamo, strided inputs that share a storage are rebuilt from it at the example's offsets if one is
    written, and no guard says so: the tensors of every layer of a pool would be those of the first.
    """
    if torch.compiler.is_dynamo_compiling():
        from torch._dynamo.comptime import comptime

        comptime(_guard_offsets)


def _guard_offsets(context: Any) -> None:
    with suppress(ImportError, AttributeError, NotImplementedError):
        from torch._dynamo.guards import GuardBuilder, install_guard
        from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource

        storage = context.get_local("written").as_fake().untyped_storage()
        graph = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
        views = [x for x in graph.graphargs if x.fake_tensor is not None and x.fake_tensor.untyped_storage() is storage]
        if not views:
            return
        # An argument becomes an input only when it is first used, which may be after the write.
        memory, given = views[0].example.untyped_storage(), _leaves(graph.local_scope)
        given = [x for x in given if type(x) is torch.Tensor and x.layout is torch.strided]
        sharing = {x for x in given if x.untyped_storage() is memory} | {x.example for x in views}
        if len(sharing) > 1 and not all(x.is_contiguous() for x in sharing):
            for view in views:
                if isinstance(start := view.fake_tensor.storage_offset(), int):
                    offset = CallFunctionNoArgsSource(AttrSource(view.source, "storage_offset"))
                    install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))
                    # The cache of compiled graphs ignores offsets too, so the graph itself must differ.
                    context.graph().call_function(torch._assert, (True, f"offset {start}"))
