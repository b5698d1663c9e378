"""From PyTorch's conventions to a request: heads come before tokens, and a causal mask starts at the top left."""

from typing import Any

import torch
from torch import Tensor

from .._core.attention.arguments import make_request
from .._core.attention.op import ATTENTION
from .._core.attention.request import Request, Saved
from .._core.checks import check_tensor


def request_of(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, top_left: bool, scale: float | None,
    **options: Any,
) -> Request:  # fmt: skip
    """For (batch, heads, tokens, head_dim). A mask of floats is a bias."""
    if mask is not None:
        check_tensor("attn_mask", mask)
    if top_left:
        queries, keys = q.shape[2], k.shape[2]
        if queries >= keys:
            options["window_size"] = -1, queries - keys
        elif v.shape[2] == keys and (mask is None or mask.shape[-1:] in ((), (1,), (keys,))):  # or else the core raises
            k, v, options["causal"] = k[:, :, :queries], v[:, :, :queries], True  # no query sees the rest
            mask = mask[..., :queries] if mask is not None and mask.dim() else mask
    if mask is not None:
        options["attn_bias" if mask.is_floating_point() else "attn_mask"] = mask
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return make_request(q, k, v, dropout_p, scale, dialect="pytorch", **options)


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, top_left: bool,
    scale: float | None, enable_gqa: bool, **options: Any,
) -> Tensor:  # fmt: skip
    """With any leading axes, which broadcast."""
    q, k, v, leading = query.shape, key.shape, value.shape, None
    if not (len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1] and (enable_gqa or q[1] == k[1])):
        leading = _leading_axes(query, key, value, enable_gqa)
        query = _with_one_batch_axis(query.expand(*leading, -1, -1), leading)
        if k[-3:-2] != v[-3:-2]:
            key, value = (_with_heads(x, query.shape[1]) for x in (key, value))
        key, value = _with_one_batch_axis(key, leading), _with_one_batch_axis(value, leading)
        if len(leading) > 2 and isinstance(mask, Tensor) and mask.dim() > 3:
            _check_broadcasts("attn_mask", mask, leading)
            mask = mask.flatten(0, -4) if mask.shape[:-3].numel() == 1 else _with_one_batch_axis(mask, leading)
    out = ATTENTION.run(request_of(query, key, value, mask, dropout_p, top_left, scale, **options)).out.transpose(1, 2)
    return out if leading is None else out.view(*leading, *out.shape[2:])


@torch.no_grad()
def forward_pass(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, top_left: bool, scale: float | None) -> Any:
    """The output and the LSE, as PyTorch's operators give them: that of a row which sees no key is 0."""
    out, lse, _ = ATTENTION.run(request_of(q, k, v, mask, 0.0, top_left, scale, needs_lse=True, autocast=False))
    assert lse is not None
    return out.transpose(1, 2), lse.masked_fill_(lse == -torch.inf, 0)


@torch.no_grad()
def backward_pass(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Tensor | None, top_left: bool,
    scale: float | None, needs_bias_grad: bool = False,
) -> tuple[Any, ...]:  # fmt: skip
    """The gradients of q, k and v, and of the bias if it is wanted."""
    wanted = {"needs_lse": True, "needs_grad": True, "needs_bias_grad": needs_bias_grad, "autocast": False}
    request = request_of(q, k, v, mask, 0.0, top_left, scale, **wanted)
    dq, dk, dv, *dbias = ATTENTION.differentiate(Saved(out.transpose(1, 2), lse, dout.transpose(1, 2)), request)
    if unseen := k.shape[2] - dk.shape[1]:
        dk, dv = (torch.nn.functional.pad(x, (0, 0, 0, 0, 0, unseen)) for x in (dk, dv))
        dbias = [torch.nn.functional.pad(x, (0, mask.shape[-1] - x.shape[-1])) for x in dbias if mask is not None]
    return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2), *dbias


def laid_out_like(out: Tensor, query: Tensor) -> Tensor:
    """PyTorch's fused kernels order the output's memory as the query's. Programs `view` it, and Inductor asserts it."""
    if out.shape != query.shape:
        return out.contiguous()
    if out.stride() == query.stride():
        return out
    strides = torch.empty_like(query).stride()
    if all(size == 1 or has == wanted for size, has, wanted in zip(out.shape, out.stride(), strides, strict=True)):
        return out
    return out.new_empty_strided(out.shape, strides).copy_(out)


def _leading_axes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> list[int]:
    """The sizes of the output's axes, up to and including its heads."""
    named = {"query": query, "key": key, "value": value}
    leading = [1] * (max(query.dim(), key.dim(), value.dim()) - 2)
    for name, x in named.items():
        if x.dim() < 2:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; it must be (..., seqlen, head_dim)")
        for axis in range(-1, 1 - x.dim(), -1):
            if leading[axis] == 1 and not (enable_gqa and axis == -1 and name != "query"):
                leading[axis] = x.shape[axis - 2]
    for name, x in named.items():
        _check_broadcasts(name, x, leading, enable_gqa)
    return leading


def _check_broadcasts(name: str, x: Tensor, leading: list[int], enable_gqa: bool = False) -> None:
    sizes = list(x.shape[:-2])
    if enable_gqa and sizes and leading[-1] % sizes[-1] == 0:
        sizes[-1] = 1
    if len(sizes) > len(leading) or any(n not in (1, m) for n, m in zip(sizes[::-1], leading[::-1], strict=False)):
        groups = "" if enable_gqa or name == "attn_mask" else ", or enable_gqa must be set for fewer heads"
        raise ValueError(f"{name} has shape {tuple(x.shape)}; its leading axes must broadcast to {leading}{groups}")


def _with_heads(x: Tensor, heads: int) -> Tensor:
    x = x if x.dim() > 2 else x[None]
    return x.repeat_interleave(heads // x.shape[-3], -3)


def _with_one_batch_axis(x: Tensor, leading: list[int]) -> Tensor:
    own = (1, *x.shape)[-3:]
    return x.expand(*leading[:-1], *own).reshape(-1, *own)
