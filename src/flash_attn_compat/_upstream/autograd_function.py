"""The shape of upstream's `FlashAttn*Func` classes."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch


class AttentionFunction(torch.autograd.Function):
    """`apply` makes the public call, which has gradients already. A subclass with both passes of its own runs them."""

    call: Callable[..., Any]

    @classmethod
    def apply(cls, *args: Any) -> Any:
        if cls.forward is AttentionFunction.forward and cls.backward is AttentionFunction.backward:
            return cls.call(*args)
        return super().apply(*args)

    @staticmethod
    def forward(ctx: Any, *args: Any) -> NoReturn:
        _refuse("forward")

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        _refuse("backward")


def _refuse(method: str) -> NoReturn:
    raise NotImplementedError(
        f"flash_attn_compat's FlashAttn*Func classes have apply, but no {method} to call or inherit; "
        f"write one with _flash_attn_{method}"
    )
