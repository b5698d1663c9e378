"""The shape of upstream's `FlashAttn*Func` classes."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch


class AttentionFunction:
    """`apply` is the public call, which has gradients already. A subclass with passes of its own runs those."""

    apply: Callable[..., Any]

    def __init_subclass__(cls) -> None:
        if "apply" not in vars(cls) and vars(cls).keys() & {"forward", "backward"}:
            passes = {"forward": staticmethod(cls.forward), "backward": staticmethod(cls.backward)}
            function: Any = type(cls.__name__, (torch.autograd.Function,), passes)
            cls.apply = function.apply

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
