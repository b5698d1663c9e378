"""TorchScript, whose compiled code does not pass through the replacements."""

import re
import sys
from typing import Any

import torch

from .callers import REPLACED, Function, wrap
from .gpu import GPU, HOST
from .marks import settle
from .placement import placed

_MOVE = re.compile(r"\bDevice\b|aten::(cpu|cuda|type_as)\b")


def patch() -> None:
    wrap(torch.jit, "load", _placing)
    if GPU.is_split:
        wrap(torch.jit, "script", _serving_moves)
        wrap(getattr(torch.jit, "ScriptFunction", None), "__call__", _preferring_the_source)
    if builtins := sys.modules.get("torch.jit._builtins"):  # which goes with TorchScript
        for new, real in REPLACED.items():
            if operator := builtins._find_builtin(real):
                builtins._register_builtin(new, operator)


def _placing(real: Function) -> Function:
    def load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        module = real(f, place := placed(map_location), *args, **kwargs)
        for x in (*module.parameters(), *module.buffers()) if GPU.holds(place or HOST) else ():
            settle(x, place or HOST)
        return module

    return load


def _serving_moves(real: Function) -> Function:
    """A function that names a device runs as Python. A module's `x.cpu()`, which would return `x`, gets a clone."""

    def script(obj: Any, optimize: Any = None, _frames_up: int = 0, *args: Any, **kwargs: Any) -> Any:
        result = real(obj, optimize, _frames_up + 1, *args, **kwargs)
        for graph in _graphs(result) if result is not obj else ():
            if isinstance(result, torch.jit.ScriptFunction) and _MOVE.search(str(result.inlined_graph)):
                vars(result)["source"] = obj
            for node in graph.findAllNodes("aten::cpu"):
                if (source := node.inputsAt(0)).node().kind() != "aten::clone":
                    with graph.insert_point_guard(node):
                        node.replaceInput(0, graph.insert("aten::clone", [source]))
        return result

    return script


def _preferring_the_source(real: Function) -> Function:
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        source = None if torch.jit.is_tracing() else vars(self).get("source")
        return source(*args, **kwargs) if source else real(self, *args, **kwargs)

    return call


def _graphs(script: Any) -> list[Any]:
    if isinstance(script, torch.jit.ScriptModule):
        compiled: list[Any] = [module._c for module in script.modules()]
        return [each._get_method(name).graph for each in compiled for name in each._method_names()]
    return [script.graph] if isinstance(script, torch.jit.ScriptFunction) else []
