"""The first-use check. On hardware where a backend has never run, it first computes small calls with known answers.

A form is what can make a vendor pick another kernel: the device, dtypes, head sizes and features, but no exact length.
"""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .backend import Backend, Candidate
from .fields import mapped
from .tensors import is_capturing, runs_eagerly, without_autocast

# Of a row's norm. This looks for wrong kernels, and must never reject one for its rounding.
_TOLERANCE = 0.05
FAILED = "failed its first-use check"


class Miniature(Hashable, Protocol):
    """The form of a call. `of(facts)` makes one."""

    def calls(self) -> Iterator[Any]:
        """Small requests of this form, on the CPU."""

    def answers(self, kernel: Any, request: Any) -> dict[str, Tensor]:
        """The outputs and gradients of one, by name."""


_failures: dict[tuple[Candidate, Miniature, torch.device], str] = {}  # empty for one that passed


class Verdict(NamedTuple):
    candidate: Any  # the first that passed, or None
    failures: tuple[str, ...] = ()  # of those before it
    final: bool = True  # if not, the check could not run now, and the next call must ask again


def verdict(op: Any, backend: Backend[Any], facts: Any) -> Verdict:
    """For a backend that does not decline these facts."""
    device = facts.q.device
    failures: list[str] = []
    for candidate in backend.unproven(facts):
        if not torch.get_device_module(device).is_available():  # the tensors are fake
            break
        key = candidate, op.miniature_type.of(facts), device
        if key not in _failures:
            if is_capturing(device) or not runs_eagerly(()):
                return Verdict(candidate, tuple(failures), final=False)
            _failures[key] = _failure(op, backend, *key)
        if not _failures[key]:
            return Verdict(candidate, tuple(failures))
        failures.append(f"{candidate.name} {FAILED}: {_failures[key]}")
    return Verdict(None if failures else backend, tuple(failures))


@torch.no_grad()
def _failure(op: Any, backend: Backend[Any], candidate: Candidate, form: Miniature, device: torch.device) -> str:
    for call in form.calls():
        request = mapped(call, lambda _, x: x.to(device))
        if backend.declines(facts := op.facts(request)):
            continue
        try:
            answers = without_autocast(request.q, form.answers, candidate.kernel(facts), request)
            answers = {name: x.cpu().double() for name, x in answers.items()}  # the device reports its errors here
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        exact = mapped(call, lambda _, x: x.double() if x.is_floating_point() and x.itemsize > 1 else x)
        for name, want in form.answers(op.reference.kernel(op.facts(exact)), exact).items():
            if wrong := _wrong_rows(answers[name], want):
                return f"{name} is wrong in {wrong} of {want.shape[:-1].numel()} rows"
    return ""


def _wrong_rows(got: Tensor, want: Tensor) -> int:
    """A row's values may cancel by chance, so the average row sets a floor."""
    error, size = (got - want).where(got != want, 0).norm(dim=-1), want.nan_to_num(0, 0, 0).norm(dim=-1)
    return int((~(error <= _TOLERANCE * size.maximum(size.mean()))).sum())


def on_untried_gpus(backend: Backend[Any], facts: Any) -> list[Candidate]:
    """`unproven`, for the GPUs of Apple, Intel and AMD."""
    kind = facts.q.device.type
    return [backend] if kind in ("mps", "xpu") or (kind == "cuda" and torch.version.hip) else []
