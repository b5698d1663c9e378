"""A call's static facts as a cache key. `fields` is a named tuple, of which the first `tensors` are tensors or None."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from ..attention.request import Fields, Spec

Key = tuple[Any, ...]


def key_of(fields: tuple[Any, ...], tensors: int) -> Key:
    return (*[x if x is None else (x.shape, x.dtype, x.device) for x in fields[:tensors]], fields[tensors:])


def plain_key(fields: tuple[Any, ...], tensors: int) -> Key | None:
    """`key_of`, or None unless every tensor is a plain one. A subclass may have no memory for a kernel to read."""
    key: list[Any] = []
    for x in fields[:tensors]:
        if x is None:
            key.append(None)
        elif type(x) is Tensor or type(x) is Parameter:
            key.append((x.shape, x.dtype, x.device))
        else:
            return None
    key.append(fields[tensors:])
    return tuple(key)


def facts_of(kind: Callable[..., Fields], key: Key) -> Fields:
    """The named tuple again, with a Spec in the place of each tensor."""
    return kind(*[spec and Spec(*spec) for spec in key[:-1]], *key[-1])
