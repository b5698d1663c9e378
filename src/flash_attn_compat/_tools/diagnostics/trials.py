"""What the self-test's trials of attention and of the delta rule share."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.dispatch.fields import flat
from ..._core.dispatch.first_use import FAILED
from . import comparison
from .comparison import moved

# Tighter than verify mode's in bf16, since these inputs have no outliers. Gradients get twice this tolerance.
TOLERANCE = comparison.TOLERANCE | {torch.bfloat16: 2**-6}
GRADIENT_FACTOR = 2


class Declined(Exception):
    """The backend serves no call with the feature. The message is its shortest list of reasons."""

    def __init__(self, refusals: list[list[str]]) -> None:
        fewest = min(refusals, key=len)
        super().__init__("; ".join(fewest))


class Measurement(NamedTuple):
    name: str  # of the tensor, and of the call that made it
    error: float
    allowed: float


def refusal(op: Any, request: Any, backend: str) -> list[str]:
    """Why the backend declines the request. A failed first-use check is a finding, and so it raises."""
    reasons: list[str] = op.route(request).declined.get(backend, [])
    if any(FAILED in reason for reason in reasons):
        raise RuntimeError("; ".join(reasons))
    return reasons


def leaves(request: Any, names: tuple[str, ...], device: torch.device | str, dtype: torch.dtype | None = None) -> Any:
    """A copy of the request on the device, whose named tensors have the dtype and, if it needs them, gradients."""
    request = moved(request, device)
    found = {name: x for name in names if (x := flat(request)[name]) is not None}
    return request._replace(**{
        name: x.to(dtype or x.dtype).clone().requires_grad_(flat(request)["needs_grad"])
        for name, x in found.items()
        if x.is_floating_point() and x.itemsize > 1
    })  # fmt: skip


def gradients(request: Any, names: tuple[str, ...], outputs: list[Tensor]) -> dict[str, Tensor]:
    """The gradients of a fixed random combination of the outputs, whose weights every dtype holds exactly."""
    generator = torch.Generator().manual_seed(1)
    weights = [(torch.randint(-6, 9, x.shape, generator=generator) / 4).to(x) for x in outputs]
    inputs = {f"d{name}": x for name in names if (x := flat(request)[name]) is not None}
    return dict(zip(inputs, torch.autograd.grad(outputs, list(inputs.values()), weights), strict=True))


def compare(call: str, got: dict[str, Tensor], want: dict[str, Tensor], tolerance: float) -> Iterator[Measurement]:
    for name, x in got.items():
        x, expected = x.detach().cpu().double(), want[name].detach()
        if x.shape != expected.shape:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; it must be {tuple(expected.shape)}")
        error = (x - expected).where(x != expected, 0).abs().max()
        size = 1.0 if name == "lse" else float(expected.abs().max()) or 1.0  # the LSE is a logarithm
        yield Measurement(f"{name} of {call}", float(error), tolerance * size * GRADIENT_FACTOR ** name.startswith("d"))
