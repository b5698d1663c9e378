"""The program's source gets the same answers, and its moves copy, under `torch.compile` too."""

import inspect
import sys
from types import CodeType
from typing import Any

import torch

from .callers import PRETENDED, REPLACED, Function, is_program, on_import, wrap
from .gpu import GPU, Device, names_cuda
from .host import AUTOCAST, on_host, seen_from
from .placement import FACTORIES, HOST
from .private import default_device

_MOVES = ("cpu", "cuda", "to")
_QUESTIONS = ("is_", "device_count", "current_accelerator", "get_autocast")  # whose answers are built into the code
_FACTORIES = FACTORIES[torch].split()


def patch() -> None:
    for step in _skip_our_frames, _answer:
        on_import("torch._dynamo", step)


def _answer(dynamo: Any) -> None:
    variables, constant = dynamo.variables, dynamo.variables.ConstantVariable.create

    def reading(answer: Function) -> Function:
        def read(tensor: Any, tracer: Any) -> Any:
            if (device := tensor.device) is None:
                return None
            if _on_host(tensor.as_proxy().node):
                device = HOST
            elif is_program(tracer.f_globals):
                device = GPU.shown(device)
            elif device == GPU.real:
                device = GPU.real
            return constant(answer(device))

        return read

    def copying(real: Function) -> Function:
        def call_method(tensor: Any, tracer: Any, name: str, *args: Any, **kwargs: Any) -> Any:
            result = real(tensor, tracer, name, *args, **kwargs)
            is_move = name in _MOVES and isinstance(result, variables.TensorVariable)
            if is_move and _on_host(tensor.as_proxy().node) != _on_host(result.as_proxy().node):
                return real(result, tracer, "clone", [], {})
            return result

        return call_method

    def pretending(real: Function) -> Function:
        def call_function(function: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
            value: Any = getattr(function, "value", None) or getattr(function, "fn", None)
            is_question = inspect.isfunction(value) and value in PRETENDED and value.__name__.startswith(_QUESTIONS)
            if is_question and not kwargs and all(x.is_python_constant() for x in args):
                ask = (PRETENDED if is_program(tracer.f_globals) else REPLACED)[value]
                if isinstance(answer := ask(*(x.as_python_constant() for x in args)), int | Device | torch.dtype):
                    return constant(answer)
            return real(function, tracer, args, kwargs)

        return call_function

    def naming_the_hosts_autocast(real: Function) -> Function:
        def named(x: Any) -> Any:
            return constant(AUTOCAST) if x.is_python_constant() and x.as_python_constant() == "cpu" else x

        def call_function(kind: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
            if kind.value is torch.autocast and GPU.is_split and is_program(tracer.f_globals):
                args, kwargs = list(map(named, args)), {name: named(x) for name, x in kwargs.items()}
            return real(kind, tracer, args, kwargs)

        return call_function

    wrap(variables.TorchCtxManagerClassVariable, "call_function", naming_the_hosts_autocast)
    variables.TensorVariable.method_attr_device = reading(lambda device: device)
    variables.TensorVariable.method_attr_is_cuda = reading(lambda device: device.type == "cuda")
    variables.TensorVariable.method_attr_is_cpu = reading(lambda device: device.type == "cpu")
    # Dynamo reads it from a fake tensor only if it is PyTorch's own.
    getattr(variables.tensor, "all_tensor_attrs", {})["grad"] = torch.Tensor.__base__.grad  # type: ignore[union-attr]
    wrap(variables.TensorVariable, "call_method", copying)
    for kind in variables.TorchInGraphFunctionVariable, variables.SkipFunctionVariable, variables.UserFunctionVariable:
        wrap(kind, "call_function", pretending)


def returning_to_the_host(real: Function) -> Function:
    """Wraps the call that hands a traced graph to Inductor, whose code makes every tensor on the device."""

    def compile_graph(self: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        (output,) = graph.graph.find_nodes(op="output")
        sides = [isinstance(x, torch.fx.Node) and _on_host(x) for x in output.args[0]]
        run = real(self, graph, *args, **kwargs)
        if not any(sides):
            return run
        return lambda *inputs: [seen_from(True, y) if host else y for y, host in zip(run(*inputs), sides, strict=True)]

    return compile_graph


def _on_host(node: Any) -> bool:
    """Follows `host.py`'s rule through a traced graph. The answers are kept on the nodes, in the graph's order."""
    if "on_host" not in node.meta:
        earlier = [node]
        while earlier[-1].prev.op != "root" and "on_host" not in earlier[-1].prev.meta:
            earlier.append(earlier[-1].prev)
        for each in reversed(earlier):
            each.meta["on_host"] = GPU.is_split and _lands_on_host(each)
    return bool(node.meta["on_host"])


def _lands_on_host(node: Any) -> bool:
    if "grapharg" in node.meta:
        return isinstance(x := node.meta["grapharg"].example, torch.Tensor) and on_host(x)
    name = getattr(node.target, "__name__", node.target)
    if name in ("cpu", "cuda"):
        return name == "cpu"
    device = node.args[1] if name == "to" and node.args[1:] else node.kwargs.get("device")
    if isinstance(device, str | Device) or names_cuda(device):
        return str(device) == "cpu" and device is not GPU.real
    inputs = [x for x in node.all_input_nodes if isinstance(x.meta.get("example_value"), torch.Tensor | tuple | list)]
    if name == "to" and device in inputs:
        return _on_host(device)
    if not inputs:
        return name in _FACTORIES and (default_device() or (GPU.real if GPU.is_default else HOST)) is HOST
    return all(map(_on_host, inputs))


def _skip_our_frames(dynamo: Any) -> None:
    """After a graph break, dynamo would compile our replacements as frames of their own, and hide their callers."""

    def skip(code: CodeType) -> None:
        dynamo.eval_frame.skip_code(code)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                skip(constant)

    for name, module in list(sys.modules.items()):
        if name.startswith(f"{__package__}."):
            owners = [module, *(value for value in vars(module).values() if isinstance(value, type))]
            for function in (value for owner in owners for value in vars(owner).values()):
                if inspect.isfunction(function := inspect.unwrap(function)) and function.__module__ == name:
                    skip(function.__code__)
