"""TorchScript, whose compiled code does not pass through the replacements."""

import re
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from .callers import REPLACED, Function, wrap
from .gpu import GPU, HOST
from .marks import place_of, settle
from .placement import placed
from .private import tensors_in

_USES_A_DEVICE = re.compile(r"\bDevice\b|aten::(cpu|cuda|type_as)\b")
_NAMES_A_DEVICE = re.compile(r"Device = prim::Constant|aten::(cpu|cuda|device)\b")


def patch() -> None:
    wrap(torch.jit, "load", _placing)
    if GPU.is_split:
        wrap(torch.jit, "script", _serving_moves)
        for kind in "ScriptFunction", "ScriptMethod":
            wrap(getattr(torch, kind, None), "__call__", _preferring_the_source)
    if builtins := sys.modules.get("torch.jit._builtins"):  # which goes with TorchScript
        for new, real in REPLACED.items():
            if operator := builtins._find_builtin(real):
                builtins._register_builtin(new, operator)


def _placing(real: Function) -> Function:
    def load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        module = real(f, place := placed(map_location), *args, **kwargs)
        for x in (*module.parameters(), *module.buffers()) if GPU.holds(place or HOST) else ():
            settle(x, place or HOST)
        if GPU.is_split:
            _guard_moves(module)
        return module

    return load


def _guard_moves(loaded: Any) -> None:
    """It has no Python. So its moves to the host get a copy, and it refuses tensors of several places."""
    methods = [(each._c._get_method(name), each) for each in loaded.modules() for name in each._c._method_names()]
    for graph in (method.graph for method, _ in methods):
        for node in *graph.findAllNodes("aten::cpu"), *graph.findAllNodes("aten::to"):
            devices = (x.node() for x in node.inputs() if str(x.type()) == "Device")
            if node.kind() == "aten::cpu" or any(_NAMES_A_DEVICE.search(str(device)) for device in devices):
                with graph.insert_point_guard(node):
                    node.replaceInput(0, graph.insert("aten::clone", [node.inputsAt(0)]))
    for method, module in methods:  # afterwards, since inlining keeps a copy of each graph
        if _USES_A_DEVICE.search(str(method.inlined_graph)):
            vars(getattr(module, method.name)).update(source=_refuse_several_places, module=module)


def _refuse_several_places(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        "loaded TorchScript cannot move tensors between redirected devices; move the inputs to the module's device"
    )


def _serving_moves(real: Function) -> Function:
    """Compiled code sees one CPU, so a function or method in which that could show runs as Python."""

    def script(obj: Any, optimize: Any = None, _frames_up: int = 0, *args: Any, **kwargs: Any) -> Any:
        result = real(obj, optimize, _frames_up + 1, *args, **kwargs)
        for compiled, source, module in _sources(result, obj) if result is not obj else ():
            if _USES_A_DEVICE.search(graph := str(compiled.inlined_graph)):
                # A method's Python may want attributes that the compiled module lacks, so it is the last resort.
                vars(compiled).update(source=source, module=None if _NAMES_A_DEVICE.search(graph) else module)
        return result

    return script


def _sources(script: Any, original: Any) -> Iterator[tuple[Any, Function, Any]]:
    """Each compiled function or method, its Python, and its module."""
    if isinstance(script, torch.jit.ScriptFunction):
        yield script, original, None
    elif isinstance(script, torch.jit.ScriptModule) and not isinstance(original, torch.jit.ScriptModule):
        for name, method in vars(script).items():
            if isinstance(method, torch.ScriptMethod) and hasattr(type(original), name):
                yield method, partial(getattr(type(original), name), script), script
        for name, child in script._modules.items():
            yield from _sources(child, original._modules[name])


def _preferring_the_source(real: Function) -> Function:
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        source, module = None if torch.jit.is_tracing() else vars(self).get("source"), vars(self).get("module")
        if source and module is not None:
            tensors = *tensors_in((args, kwargs)), *module.parameters(), *module.buffers()
            source = source if len({id(place_of(x)) for x in tensors}) > 1 else None
        return source(*args, **kwargs) if source else real(self, *args, **kwargs)

    return call
