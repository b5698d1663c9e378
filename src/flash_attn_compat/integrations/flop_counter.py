"""What `torch.utils.flop_counter.FlopCounterMode` counts for our operators.

As for PyTorch's own attention, every query-key pair of a sequence counts, masked or not.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..core.attention.op import ATTENTION
from ..core.attention.request import Request
from ..core.attention.sequences import sequences
from ..core.delta_rule import request as delta_rule
from ..core.delta_rule.op import DELTA_RULE
from ..core.dispatch.registration import Operator


def register(flop_counter: Any) -> None:
    """Takes the module, which we do not import, because it imports Triton."""

    def count(operator: Operator, formula: Callable[[Any], int]) -> None:
        def flops(*arguments: Any, out_val: Any) -> int:
            return formula(operator.unpack(arguments)[-1])

        flop_counter.register_flop_formula(operator.overload.overloadpacket, get_raw=True)(flops)

    count(ATTENTION.forward, lambda r: 2 * _pairs(r) * (r.head_dim + r.head_dim_v * (1 if r.qv is None else 2)))
    count(ATTENTION.backward, lambda r: 2 * _pairs(r) * (3 * r.head_dim + 2 * r.head_dim_v))
    count(DELTA_RULE.forward, _state_products)
    count(DELTA_RULE.backward, lambda r: 2 * _state_products(r))


def _pairs(request: Request) -> int:
    if type(request.q) is not torch.Tensor or request.q.is_meta:  # the lengths cannot be read, so their bounds count
        return request.heads * request.q.shape[:-2].numel() * request.seqlen_k
    return request.heads * sum(sequence.seqlen_q * sequence.seqlen_k for sequence in sequences(request))


def _state_products(request: delta_rule.Request) -> int:
    """Each token reads the state with k, writes to it, and reads it with q."""
    return 6 * request.v.numel() * request.head_dim
