"""The self-test's calls of the gated delta rule: each feature in a prefill, in training, and in decoding."""

from collections.abc import Iterator
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize

from ..._core.delta_rule.backend import FEATURES
from ..._core.delta_rule.op import DELTA_RULE
from ..._core.delta_rule.request import Request
from . import definitions
from .comparison import DELTA_RULE_TOLERANCE
from .trials import TOLERANCE, Declined, Measurement, compare, gradients, leaves, refusal

OP = DELTA_RULE
NAMES = ("plain", *FEATURES)

_TRAINING = {"backward", "state_gradient"}


def measure(feature: str, backend: str, dtype: torch.dtype, device: torch.device) -> Iterator[Measurement]:
    tolerance = max(TOLERANCE[dtype], 0 if device.type == "cpu" else DELTA_RULE_TOLERANCE)
    modes = [set()] if feature in _TRAINING else [set(), {"backward"}, {"decode", "initial_state", "final_state"}]
    refusals = []
    for mode in modes:
        features = frozenset({feature, *mode})
        request = leaves(build(features, dtype)._replace(backend=backend), OP.differentiable, device)
        refusals.append(refusal(OP, request, backend))
        if not refusals[-1]:
            got = _results(request, *OP.run(request))
            yield from compare(" + ".join(sorted(features)), got, _expected(features, dtype), tolerance)
    if all(refusals):
        raise Declined(refusals)


def _results(request: Request, out: Tensor, state: Tensor | None) -> dict[str, Tensor]:
    found = {"out": out, "final_state": state} if request.output_final_state and state is not None else {"out": out}
    return found | (gradients(request, OP.differentiable, list(found.values())) if request.needs_grad else {})


@lru_cache(maxsize=4)
def _expected(features: frozenset[str], dtype: torch.dtype) -> dict[str, Tensor]:
    request = leaves(build(features, dtype), OP.differentiable, "cpu", torch.float64)
    return _results(request, *definitions.delta_rule(request))


def build(features: frozenset[str], dtype: torch.dtype) -> Request:
    """Two sequences on the CPU. Outside decoding, one at least is longer than the kernels' chunks of 64."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    lengths = (1, 1) if "decode" in features else (70, 20)
    axes = (1, sum(lengths)) if "varlen" in features else (2, lengths[0])
    heads, head_dim = 4 if "gva" in features else 2, 64
    head_dim_v = 128 if "head_dim_v" in features else head_dim
    q, k = normal(2, *axes, 2, head_dim)
    if "l2norm" not in features:
        q, k = normalize(q, dim=-1), normalize(k, dim=-1)
    return Request(
        q.to(dtype),
        k.to(dtype),
        normal(*axes, heads, head_dim_v).to(dtype),
        g=logsigmoid(normal(*axes, heads) + 3),
        beta=normal(*axes, heads).sigmoid().to(dtype),
        initial_state=normal(2, heads, head_dim, head_dim_v)
        if features & {"initial_state", "state_gradient"}
        else None,
        cu_seqlens=torch.tensor([0, lengths[0], sum(lengths)]) if "varlen" in features else None,
        scale=head_dim**-0.5,
        l2norm="l2norm" in features,
        output_final_state=bool(features & {"final_state", "state_gradient"}),
        recurrent="decode" in features,
        needs_grad=bool(features & _TRAINING),
    )
