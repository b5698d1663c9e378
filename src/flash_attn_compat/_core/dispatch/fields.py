"""A call is a named tuple of tensors and options. Its facts are the same fields, with a Spec for each tensor."""

from typing import Any, NamedTuple, Protocol, TypeVar, get_args, get_type_hints

import torch


class Shaped(Protocol):
    """What a tensor and its Spec have in common."""

    @property
    def shape(self) -> torch.Size: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def device(self) -> torch.device: ...


class Spec(NamedTuple):
    """What is known of a tensor without reading it."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


T = TypeVar("T", bound=Shaped, covariant=True)  # a field that holds a tensor, or its Spec
Fields = TypeVar("Fields", bound=tuple[Any, ...])  # a named tuple


def field_types(kind: type) -> dict[str, str]:
    """The type of each field of a named tuple, as an operator's schema spells it."""
    options = {float: "float", int: "SymInt", bool: "bool", str: "str"}
    hints = get_type_hints(kind)
    return {name: options.get(hint, "Tensor?" if get_args(hint) else "Tensor") for name, hint in hints.items()}


def tensor_fields(kind: type) -> tuple[str, ...]:
    return tuple(name for name, spelled in field_types(kind).items() if spelled.startswith("Tensor"))


def replaced(fields: Fields, **changes: Any) -> Fields:
    """`_replace`, which torch 2.6 cannot compile."""
    kind: Any = type(fields)
    values = list(fields)
    for name, value in changes.items():
        values[kind._fields.index(name)] = value
    return kind(*values)
