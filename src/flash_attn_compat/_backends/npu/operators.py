"""npu_fusion_attention and its gradient, with one signature for both versions, and their shared mask."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..._core.attention.request import Request
from ..._core.attention.transfers import upload
from ..common.tensors import widened
from .tokens import Live, longest
from .vendor import stack

FULL_MASK, CAUSAL, BAND = 1, 3, 4  # sparse_mode. Both of the last two align to the bottom right, as we do
_SWITCHING = threading.Lock()  # each device has a thread for its backward passes


@cache
def compressed_mask(device: torch.device) -> Tensor:
    """The fixed mask that the operators take for a causal or band mask of any size. True hides a key."""
    return upload(torch.ones(2048, 2048, dtype=torch.bool, device="cpu").triu(1), device)


def mask_options(request: Request, live: Live) -> dict[str, Any]:
    """The window of trimmed sequences. The operators read -1 as an offset, so an unbounded side becomes a length."""
    seqlen_q, seqlen_k = longest(live)
    left, right = request.mask.window_left, request.mask.window_right
    open_left, open_right = not 0 <= left < seqlen_k - 1, not 0 <= right < seqlen_q - 1
    if open_left and open_right:
        return {}
    mask = compressed_mask(request.q.device)
    if open_left and right == 0:
        return {"atten_mask": mask, "sparse_mode": CAUSAL}
    sides = {"pre_tokens": seqlen_k if open_left else left, "next_tokens": seqlen_q - 1 if open_right else right}
    return {"atten_mask": mask, "sparse_mode": BAND, **sides}


def attend(
    q: Tensor, k: Tensor, v: Tensor, layout: str, scale: float, options: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor, list[int]]:
    """Returns the output, each row's maximum and sum in the operator's order, and dropout's seed and offset."""
    tensors = _with_channels((q, k), (v,))
    out, top, total, _, *state = _call("npu_fusion_attention", tensors, layout, scale=scale, **options)
    return out[..., : v.shape[-1]], top[..., 0], total[..., 0], state[:2]


def gradients(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor,
    layout: str, scale: float, options: dict[str, Any], total: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The weights are exp(score - lse) / total, with both in the operator's order. By default the total is 1."""
    total = torch.ones_like(lse) if total is None else total
    top, total = (x[..., None].expand(*x.shape, 8).contiguous() for x in (lse, total))
    *tensors, out = _with_channels((q, k), (v, dout, out))
    dq, dk, dv, *_ = _call(
        "npu_fusion_attention_grad", tensors, layout, scale_value=scale, softmax_max=top,
        softmax_sum=total, attention_in=out, **options,
    )  # fmt: skip
    return dq[..., : q.shape[-1]], dk[..., : k.shape[-1]], dv[..., : v.shape[-1]]


@contextmanager
def determinism(device: torch.device) -> Iterator[None]:
    """The operators have no argument for it. At each launch, torch_npu passes PyTorch's switch to CANN and to HCCL."""
    with _SWITCHING:
        if torch.are_deterministic_algorithms_enabled():
            yield
            return
        torch.set_deterministic_debug_mode("warn")
        try:
            yield
        finally:
            torch.set_deterministic_debug_mode("default")
            torch.zeros(1, device=device)  # this launch switches HCCL back, before the next collective is queued


def _with_channels(like_keys: tuple[Tensor, ...], like_values: tuple[Tensor, ...]) -> list[Tensor]:
    """Values may be narrower than keys since CANN 8.5, as MLA's are. In all other cases both get one size."""
    channels, channels_v = like_keys[0].shape[-1], like_values[0].shape[-1]
    if channels < channels_v or channels % 16 or channels_v % 16 or stack().cann < (8, 5):
        channels = channels_v = max(channels, channels_v)
    tensors = [widened(x, channels) for x in like_keys] + [widened(x, channels_v) for x in like_values]
    return [x.contiguous() for x in tensors]


def _call(name: str, tensors: list[Tensor], layout: str, **options: Any) -> Any:
    if "pse_type" in options:
        name += "_v2"
    else:
        options = {key.replace("_tokens", "_tockens"): value for key, value in options.items()}
    heads = tensors[0].shape[layout.index("N")]
    # `sync` is for dropout. Unless it is set, every call also holds up a second stream, which no graph can capture.
    return getattr(torch.ops.npu, name)(*tensors, heads, layout, sync="keep_prob" not in options, **options)
