"""The program's source gets the same answers, and its moves copy, under `torch.compile` too."""

import inspect
import sys
from types import CodeType
from typing import Any

import torch

from .callers import PRETENDED, REPLACED, Function, is_program, nothing, on_import, wrap
from .flex import modules_of, unfused
from .gpu import GPU, HOST, Device, names_cuda
from .interception import meeting
from .marks import arrived, place_of
from .placement import FACTORIES
from .precision import AUTOCAST
from .private import default_device

_MOVES = "cpu", "cuda", "to", "type", "type_as"
_CONSTANTS = "arange", "eye", "full", "linspace", "ones", "tensor", "zeros"
_QUESTIONS = ("is_", "device_count", "current_accelerator", "get_autocast")  # whose answers are built into the code
_FACTORIES = FACTORIES[torch].split()


def patch() -> None:
    for step in _skip_our_frames, _answer, _keep_places:
        on_import("torch._dynamo", step)


def _answer(dynamo: Any) -> None:
    variables, constant = dynamo.variables, dynamo.variables.ConstantVariable.create

    def reading(answer: Function) -> Function:
        def read(tensor: Any, tracer: Any) -> Any:
            if (device := tensor.device) is None:
                return None
            if device == GPU.real:
                device = _place(tensor.as_proxy().node)
            if is_program(tracer.f_globals):
                device = GPU.shown(device)
            return constant(answer(device))

        return read

    def copying(real: Function) -> Function:
        def call_method(tensor: Any, tracer: Any, name: str, *args: Any, **kwargs: Any) -> Any:
            result = real(tensor, tracer, name, *args, **kwargs)
            is_move = name in _MOVES and isinstance(result, variables.TensorVariable)
            if is_move and _place(tensor.as_proxy().node) is not _place(result.as_proxy().node):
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


def _keep_places(dynamo: Any) -> None:
    """A backend's code knows one place, so a graph that works at another runs as it was traced."""

    def choosing(real: Function) -> Function:
        def call_user_compiler(output: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
            if output.export:
                return real(output, graph, *args, **kwargs)
            if any(_is_away(node) for module in modules_of(graph) for node in module.graph.nodes):
                return _as_traced(graph)
            (results,) = graph.graph.find_nodes(op="output")[0].args
            places = [_place(x) if isinstance(x, torch.fx.Node) else GPU.real for x in results]
            run = real(output, graph, *args, **kwargs)
            if all(place is GPU.real for place in places):
                return run
            return lambda *xs: [y if at is GPU.real else arrived(y, at) for y, at in zip(run(*xs), places, strict=True)]

        return call_user_compiler

    def inheriting(real: Function) -> Function:
        def lift(tracer: Any, outer: Any) -> Any:
            (inner := real(tracer, outer)).node.meta["place"] = _place(outer.node)
            return inner

        return lift

    if GPU.is_split:
        torch.Tensor._redirected_index = property(lambda x: GPU.index(place_of(x)))  # type: ignore[attr-defined]
        wrap(dynamo.output_graph.OutputGraph, "call_user_compiler", choosing)
        wrap(dynamo.output_graph.SubgraphTracer, "lift_tracked_freevar_to_input", inheriting)


def _is_away(node: Any) -> bool:
    """A backend's code can still make the host's constants, and move tensors to and from the host."""
    if _place(node) is HOST:
        return node.op not in ("placeholder", "output") and _name(node) not in (*_CONSTANTS, *_MOVES, "clone")
    return _place(node) is not GPU.real


def _as_traced(graph: Any) -> Function:
    """Its source spells out the places, and then counts as the program."""
    for node in (node for module in modules_of(graph) for node in module.graph.nodes):
        arguments: Any = torch.fx.node.map_aggregate((node.args, node.kwargs), _spelled_out)
        node.args, node.kwargs = arguments
    unfused(graph)
    for module in modules_of(graph):
        getattr(module, "real_recompile", nothing)()
        module.forward.__globals__["__name__"] = "traced"
    return graph.forward


def _spelled_out(x: Any) -> Any:
    return GPU.shown(x) if GPU.holds(x) else x


def _name(node: Any) -> str:
    return getattr(node.target, "__name__", node.target)


def _place(node: Any) -> Device:
    """Follows interception.py's rule through a traced graph. The nodes keep the answers, in the graph's order."""
    if "place" not in node.meta:
        earlier = [node]
        while earlier[-1].prev.op != "root" and "place" not in earlier[-1].prev.meta:
            earlier.append(earlier[-1].prev)
        for each in reversed(earlier):
            each.meta["place"] = _destination(each) if GPU.is_split else GPU.real
    return node.meta["place"]


def _destination(node: Any) -> Device:
    if "grapharg" in node.meta:
        return _guarded_place(node.meta["grapharg"])
    name, device = _name(node), node.kwargs.get("device")
    if name in _MOVES and node.args[1:]:
        device = node.args[1]
    if name == "cpu" or (name == "cuda" and device is None):
        device = name
    inputs = [x for x in node.all_input_nodes if isinstance(x.meta.get("example_value"), torch.Tensor | tuple | list)]
    if device in inputs:
        return _place(device)
    if not inputs and device is None and name in _FACTORIES:
        device = default_device() or ("cuda" if GPU.is_default else HOST)
    if names_cuda(device) or GPU.holds(device):
        return GPU.place(device)
    if isinstance(device, str | Device) and name != "type":
        return HOST if str(device).startswith("cpu") else GPU.real
    return meeting([(_place(x), getattr(x.meta["example_value"], "ndim", 1)) for x in inputs])


def _guarded_place(argument: Any) -> Device:
    """Dynamo's own guards tell only whether a tensor is marked."""
    place = place_of(x) if isinstance(x := argument.example, torch.Tensor) else GPU.real
    if place is not GPU.real and argument.source:
        guards, source = torch._dynamo.guards, torch._dynamo.source.AttrSource(argument.source, "_redirected_index")
        guards.install_guard(source.make_guard(guards.GuardBuilder.EQUALS_MATCH))
    return place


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
