"""Reading a request: its tensors, and the description by which its plan is found.

A call's *form* is its options, and its tensors' dtypes, devices and shapes, all without their lengths.
"""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple

from torch.compiler import is_compiling

from . import shortcuts
from .fields import assembled, fields_of, flat
from .shortcuts import Description
from .tensors import check_memory, has_memory, is_plain


class Lengths(NamedTuple):
    """The axes of a tensor that change from step to step, and the check of those, which takes the request."""

    axes: slice
    check: Callable[[Any], None] | None = None


class Reader:
    facts_type: ClassVar[Any]
    lengths: ClassVar[Mapping[str, Lengths]]  # by field
    length_options: ClassVar[tuple[str, ...]] = ()  # the options that are lengths too

    def __init__(self) -> None:
        self.fields = fields_of(self.facts_type)
        self.tensor_names = tuple(name for name, x in self.fields.items() if x.spelled.startswith("Tensor"))
        # For a tensor, the axes that are lengths. For an option, whether it is one.
        axes: dict[str, Any] = {name: name in self.length_options for name in self.fields}
        places: dict[str, list[tuple[str, int, slice]]] = {}  # of the tensors, by part
        for name in self.tensor_names:
            field, axes[name] = self.fields[name], self.lengths[name].axes if name in self.lengths else slice(0)
            places.setdefault(field.part, []).append((name, field.place, axes[name]))
        self._axes = assembled(self.facts_type, axes)
        self._parts = [(part, self.facts_type._field_defaults.get(part), found) for part, found in places.items()]
        paths = {
            name: f"{x.part}.{name}".lstrip(".") if x.part in places else x.part for name, x in self.fields.items()
        }
        self._options_of = attrgetter(*dict.fromkeys(paths[name] for name in axes if axes[name] is False))
        self._length_getters = [attrgetter(paths[name]) for name in self.length_options]

    def tensors(self, request: Any) -> dict[str, Any]:
        """The tensor arguments that were given, by field."""
        if is_compiling():  # which cannot tell whether two named tuples are one
            return {name: x for name, x in flat(request).items() if x is not None and name in self.tensor_names}
        found = {}
        for part_name, default, places in self._parts:
            part = getattr(request, part_name) if part_name else request
            if part is not default:
                for name, place, _ in places:
                    if part[place] is not None:
                        found[name] = part[place]
        return found

    def describe(self, request: Any, recording: bool, admitted: bool = False) -> Description | None:
        """None for a call that is not admitted yet, and has a tensor that the dispatcher must see.

        It checks the tensors' memory. While autograd is `recording`, the form says which of them require gradients.
        """
        if found := shortcuts.describe(request, self._axes, recording):
            return found
        form: list[Any] = [self._options_of(request)]
        lengths, has_gradients = [], False
        for getter in self._length_getters:
            lengths.append(getter(request))
        for part_name, default, places in self._parts:
            part = getattr(request, part_name) if part_name else request
            for name, place, axes in () if part is default else places:
                if (x := part[place]) is None:
                    continue
                if not (admitted or is_plain(x)):
                    return None
                if not has_memory(x):
                    check_memory(request.label(name), x)
                sizes, has_gradient = list(shape := x.shape), recording and x.requires_grad
                has_gradients |= has_gradient
                form += name, has_gradient, x.dtype, x.device, len(sizes)
                del sizes[axes]
                form += sizes
                lengths.append(shape)
        return tuple(form), tuple(lengths), has_gradients
