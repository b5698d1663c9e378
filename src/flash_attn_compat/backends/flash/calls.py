"""Calling a vendor's forward function from a table of its arguments."""

from collections.abc import Callable, Mapping
from inspect import Parameter
from operator import itemgetter
from typing import Any

from torch import Tensor

from ...core.attention.new_tokens import NewTokens
from ...core.attention.request import Request

NO_TOKENS = NewTokens(None, None)
_SUPPLIED = {name: index for index, name in enumerate((*Request._fields, *NewTokens._fields, "out"))}
Call = Callable[[Request, NewTokens, Tensor | None], Any]  # the last is `out`


def prepare(
    function: Callable[..., Any], parameters: Mapping[str, Parameter], fields: dict[str, str], options: dict[str, Any]
) -> Call:
    """`fields` names the field that each of the vendor's arguments takes. `options` gives the fixed ones' values.

    Names are matched to positions here, once: Python takes microseconds to match thirty keywords.
    """
    places: list[int] = []
    fixed: list[Any] = []
    unplaced = fields.keys() | options.keys()
    for name, parameter in parameters.items():
        value = options.get(name, parameter.default)
        if parameter.kind is not Parameter.POSITIONAL_OR_KEYWORD or (name not in fields and value is Parameter.empty):
            break
        if name in fields:
            places.append(_SUPPLIED[fields[name]])
        else:
            places.append(len(_SUPPLIED) + len(fixed))
            fixed.append(value)
        unplaced.discard(name)
    if unplaced:  # keyword-only, or unknown to this release, which will say so
        return _by_name(function, fields, options)
    pick, rest = itemgetter(*places), tuple(fixed)
    after_tokens = (None, *rest)
    after_request = NO_TOKENS + after_tokens

    def call(request: Request, new: NewTokens, out: Tensor | None) -> Any:
        if out is not None:
            return function(*pick(request + (new + (out,) + rest)))  # noqa: RUF005
        return function(*pick(request + (after_request if new is NO_TOKENS else new + after_tokens)))

    return call


def _by_name(function: Callable[..., Any], fields: dict[str, str], options: dict[str, Any]) -> Call:
    def call(request: Request, new: NewTokens, out: Tensor | None) -> Any:
        supplied = (*request, *new, out)
        return function(**{name: supplied[_SUPPLIED[field]] for name, field in fields.items()}, **options)

    return call
