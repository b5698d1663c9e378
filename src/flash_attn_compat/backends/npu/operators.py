"""npu_fusion_attention and its gradient, with one spelling for both versions, and the mask that the operators share."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...core.attention.request import Request
from ..common.tensors import widened
from .tokens import Live, longest

FULL_MASK, CAUSAL, BAND = 1, 3, 4  # sparse_mode. Both of the last two align to the bottom right, as we do


@cache
def compressed_mask(device: torch.device) -> Tensor:
    """Stands for a causal or band mask of any size. True hides a key."""
    return torch.ones(2048, 2048, dtype=torch.bool, device="cpu").triu(1).to(device)


def mask_options(request: Request, live: Live) -> dict[str, Any]:
    """The window of trimmed sequences. The operators take -1 for an offset, so an open side gets a length."""
    seqlen_q, seqlen_k = longest(live)
    left, right = request.window_left, request.window_right
    open_left, open_right = not 0 <= left < seqlen_k - 1, not 0 <= right < seqlen_q - 1
    if open_left and open_right:
        return {}
    mask = compressed_mask(request.q.device)
    if open_left and right == 0:
        return {"atten_mask": mask, "sparse_mode": CAUSAL}
    sides = {"pre_tokens": seqlen_k if open_left else left, "next_tokens": seqlen_q if open_right else right}
    return {"atten_mask": mask, "sparse_mode": BAND, **sides}


def attend(
    q: Tensor, k: Tensor, v: Tensor, layout: str, scale: float, options: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor, list[int]]:
    """Returns the output, each row's maximum and sum in the operator's order, and dropout's seed and offset."""
    out, top, total, _, *state = _call("npu_fusion_attention", (q, k, v), layout, scale=scale, **options)
    return out[..., : v.shape[-1]], top[..., 0], total[..., 0], state[:2]


def gradients(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor,
    layout: str, scale: float, options: dict[str, Any],
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """`lse` is in the operator's order. Its weights are exp(score - maximum) / sum, so the LSE and 1 can stand in."""
    top = lse[..., None].expand(*lse.shape, 8).contiguous()
    dq, dk, dv, *_ = _call(
        "npu_fusion_attention_grad", (q, k, v, dout), layout, scale_value=scale, softmax_max=top,
        softmax_sum=torch.ones_like(top), attention_in=widened(out, q.shape[-1]).contiguous(), **options,
    )  # fmt: skip
    return dq[..., : q.shape[-1]], dk[..., : k.shape[-1]], dv[..., : v.shape[-1]]


def _call(name: str, tensors: tuple[Tensor, ...], layout: str, **options: Any) -> Any:
    if "pse_type" in options:
        name += "_v2"
    else:
        options = {key.replace("_tokens", "_tockens"): value for key, value in options.items()}
    channels = max(x.shape[-1] for x in tensors)  # k and v must have one shape
    heads = tensors[0].shape[layout.index("N")]
    return getattr(torch.ops.npu, name)(*(widened(x, channels).contiguous() for x in tensors), heads, layout, **options)
