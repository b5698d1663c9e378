"""A request is a named tuple of tensors, options and parts. A part is a named tuple of more tensors and options.

No two fields of a request have the same name, whichever parts they are in. A request's facts are the same fields,
with a Spec for each tensor.
"""

from collections.abc import Callable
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


class Field(NamedTuple):
    part: str  # the name of the part that holds it, if any
    place: int  # in that part
    spelled: str  # its type, as an operator's schema spells it
    default: Any


T = TypeVar("T", bound=Shaped, covariant=True)  # a field that holds a tensor, or its Spec
Fields = TypeVar("Fields", bound=tuple[Any, ...])  # a named tuple
_OPTIONS = {float: "float", int: "SymInt", bool: "bool", str: "str"}
# Filled as each Op is defined. torch 2.6 can compile a lookup here, and none in a named tuple's class.
_PART_OF: dict[str, str] = {}
_PARTS: dict[str, Any] = {}


def fields_of(kind: Any, part: str = "") -> dict[str, Field]:
    """The fields of a named tuple and of its parts, by name."""
    found: dict[str, Field] = {}
    for place, (name, hint) in enumerate(get_type_hints(kind).items()):
        default = kind._field_defaults.get(name)
        if isinstance(default, tuple):
            inner = fields_of(type(default), name)
            found |= inner
            _PARTS[name] = type(default)
            _PART_OF.update(dict.fromkeys(inner, name))
        else:
            tensor = "Tensor?" if name in kind._field_defaults or get_args(hint) else "Tensor"
            found[name] = Field(part, place, _OPTIONS.get(hint, tensor), default)
    return found


def flat(fields: Any) -> dict[str, Any]:
    """The value of every field, by name."""
    kind, found = type(fields), {}
    for name, value in zip(kind._fields, fields, strict=True):
        if name in _PARTS:
            found.update(flat(value))
        else:
            found[name] = value
    return found


def assembled(kind: Any, values: dict[str, Any]) -> Any:
    """The inverse of `flat`. Fields without a value get their defaults."""
    found = {}
    for name in kind._fields:
        if name in values:
            found[name] = values[name]
        elif name in _PARTS:
            found[name] = assembled(_PARTS[name], values)
    return kind(**found)


def replaced(fields: Fields, **changes: Any) -> Fields:
    """With new values for these fields, in whichever parts they are. torch 2.6 can compile it, unlike `_replace`."""
    kind: Any = type(fields)
    values = list(fields)
    for name, value in changes.items():
        if name in kind._fields:
            values[kind._fields.index(name)] = value
        else:
            place = kind._fields.index(_PART_OF[name])
            values[place] = replaced(values[place], **{name: value})
    return kind(*values)


def mapped(fields: Fields, function: Callable[[str, Any], Any]) -> Fields:
    """With `function(name, tensor)` in the place of each tensor."""
    return replaced(fields, **{name: function(name, x) for name, x in flat(fields).items() if torch.is_tensor(x)})
