"""The self-test's calls of softmax attention: each feature alone, in training, and in decoding."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..._core.append.op import attend_with_cache
from ..._core.attention.dropout_mask import dropout_mask
from ..._core.attention.features import FEATURES
from ..._core.attention.op import ATTENTION
from ..._core.attention.parts import NewTokens
from ..._core.attention.request import Request
from ...quantization import quantize_kv
from . import definitions
from .trials import TOLERANCE, Declined, Measurement, compare, gradients, leaves, refusal

OP = ATTENTION
NAMES = ("plain", *FEATURES, "append")

_QUANTIZED = {"int8", "int4", "fp8"}
_CACHED = {"decode", "append", "seqused_k", "leftpad", "batch_idx", "paged", *_QUANTIZED}
_TRAINING = {"backward", "deterministic", "bias_grad"}
_DROPOUT = {"dropout", "dropout_mask"}
_SPARSE = {"block_indices", "block_mask"}
_DROPOUT_P = 0.25
_HEAD_DIM = _BLOCK = 128  # sizes that every vendor takes
_PAGE = 256


def measure(feature: str, backend: str, dtype: torch.dtype, device: torch.device) -> Iterator[Measurement]:
    inference_only = feature in _CACHED or (feature in FEATURES and not FEATURES[feature].has_gradient)
    modes = [set(), {"causal", "lse"} if inference_only else {"causal", "lse", "backward"}]
    if feature not in {"varlen", "seqused_q", *_TRAINING, *_DROPOUT}:
        modes.append({"causal", "decode"})
    refusals, served = [], False
    for mode in modes:
        for features in _forms(frozenset({feature, *mode})):
            request = leaves(build(features, dtype)._replace(backend=backend), OP.differentiable, device)
            if reasons := refusal(OP, request, backend):
                refusals.append(reasons)
            else:
                served = True
                yield from _trial(features, request)
                break
    if not served:
        raise Declined(refusals)


def _forms(features: frozenset[str]) -> Iterator[frozenset[str]]:
    """Some kernels serve a feature only together with another."""
    yield features
    if features & _CACHED and "batch_idx" not in features:
        yield features | {"paged"}
    if features & _QUANTIZED:
        yield features | {"channel_scales"}
    if not features & _SPARSE:
        yield from (features | {form} for form in sorted(_SPARSE))


def _trial(features: frozenset[str], request: Request) -> Iterator[Measurement]:
    name, dtype = " + ".join(sorted(features)), request.q.dtype
    out, lse, _ = _append(request) if "append" in features else OP.run(request)
    got = {"out": out, "lse": lse} if request.options.needs_lse and lse is not None else {"out": out}
    if request.options.needs_grad:
        got |= gradients(request, OP.differentiable, [out])
    want = _expected(features, dtype)
    if features & _DROPOUT:
        # V is the identity, so the output is the weights, and shows which of them were dropped.
        keep = (out != 0).transpose(1, 2).cpu()
        share = 1 - keep.sum().item() / (want["out"] != 0).sum().item()
        yield Measurement(f"the share dropped of {name}", abs(share - _DROPOUT_P), 0.02)
        if request.options.needs_dropout_mask:
            keep = ~dropout_mask(request).cpu().signbit()
        want = _define(features, dtype, keep)
    yield from compare(name, got, want, TOLERANCE[dtype])


def _append(request: Request) -> Any:
    """The same call, with each sequence's last token taken out of the cache and passed as a new one."""
    assert request.layout.seqused_k is not None
    before = request.layout.seqused_k - 1
    places: Any = torch.arange(request.batch, device=before.device), before.long()
    if request.layout.block_table is not None:
        places = request.layout.block_table[places[0], places[1] // _PAGE].long(), places[1] % _PAGE
    new = NewTokens(request.k[places][:, None], request.v[places][:, None])
    request.k[places] = request.v[places] = torch.nan
    return attend_with_cache(request._replace(seqused_k=before, new=new))


@lru_cache(maxsize=16)
def _expected(features: frozenset[str], dtype: torch.dtype) -> dict[str, Tensor]:
    return _define(features, dtype, None)


def _define(features: frozenset[str], dtype: torch.dtype, keep: Tensor | None) -> dict[str, Tensor]:
    request = leaves(build(features, dtype), OP.differentiable, "cpu", torch.float64)
    out, lse = definitions.attention(request, keep)
    return {
        "out": out.detach(),
        "lse": lse,
        **(gradients(request, OP.differentiable, [out]) if request.options.needs_grad else {}),
    }


@lru_cache(maxsize=16)
def build(features: frozenset[str], dtype: torch.dtype) -> Request:
    """Two sequences on the CPU. What the call must not read holds NaN."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    def indices(*values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32)

    heads, heads_k = (4, 2) if "gqa" in features else (2, 2)
    head_dim, head_dim_v = (192 if "head_dim_v" in features else _HEAD_DIM), _HEAD_DIM
    seqlen_q, seqlen_k = (100, _HEAD_DIM) if features & _DROPOUT else (1 if "decode" in features else 140, 300)
    q_axes: tuple[int, ...] = (2, seqlen_q)
    k_axes: tuple[int, ...] = (2, seqlen_k)
    fields: dict[str, Any] = {}
    if "varlen" in features:
        q_axes, k_axes = (183,), (365,)
        fields = {"cu_seqlens_q": indices(0, 140, 180), "cu_seqlens_k": indices(0, 60, 360)}
        fields |= {"max_seqlen_q": seqlen_q, "max_seqlen_k": seqlen_k}
    elif features & _CACHED:
        k_axes = (2, 2 * _PAGE if "paged" in features else seqlen_k)
        fields = {"from_cache": True, "seqused_k": indices(290, 150)}
    q, k, v = normal(*q_axes, heads, head_dim), normal(*k_axes, heads_k, head_dim), normal(*k_axes, heads_k, head_dim_v)
    if "sinks" in features:
        v += 0.5  # with the mean of the output's gradient, so that the terms of the sinks' gradient do not cancel
    if features & _DROPOUT:
        v = torch.eye(_HEAD_DIM)[:, None].expand_as(v).clone()
        fields |= {"dropout_p": _DROPOUT_P, "seed": torch.tensor([12, 34])}
    if "varlen" in features:
        q[180:] = k[360:] = v[360:] = torch.nan
    elif features & _CACHED:
        k[0, 290:] = v[0, 290:] = k[1, 150:] = v[1, 150:] = torch.nan
    if "batch_idx" in features:
        k, v, fields["cache_batch_idx"] = k.flip(0), v.flip(0), indices(1, 0)
    if "paged" in features:
        k, v = (x.view(4, _PAGE, heads_k, -1).flip(0) for x in (k, v))
        fields["block_table"] = indices([3, 2], [1, 0])
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    for kind in features & _QUANTIZED:
        granularity = "channel" if "channel_scales" in features else "token"
        k, v = (x if granularity == "token" else x.nan_to_num() for x in (k, v))
        (k, fields["k_scale"]), (v, fields["v_scale"]) = (quantize_kv(x, kind, granularity) for x in (k, v))

    extent = k_axes[-1] if features & _CACHED else seqlen_k
    blocks = -(-seqlen_q // _BLOCK), -(-extent // _BLOCK)
    options: dict[str, dict[str, Any]] = {
        "window": {"window_left": 70, "window_right": 9},
        "causal": {"window_right": 0},
        "attention_chunk": {"attention_chunk": 96},
        "softcap": {"softcap": 1.5},
        "alibi": {"alibi_slopes": normal(heads).sigmoid() / 8},
        "sinks": {"s_aux": normal(heads) + 4},
        "dropout_mask": {"needs_dropout_mask": True},
        "lse": {"needs_lse": True},
        "backward": {"needs_grad": True},
        "deterministic": {"needs_grad": True, "deterministic": True},
        "seqused_q": {"seqused_q": indices(seqlen_q, 33)},
        "leftpad": {"cache_leftpad": indices(3, 40)},
        "qv": {"qv": normal(*q_axes, heads, head_dim_v).to(dtype)},
        "descale": {"qk_descale": normal(2, heads_k).sigmoid(), "v_descale": normal(2, heads_k).sigmoid()},
        "attn_mask": {"attn_mask": normal(2, 1, seqlen_q, extent) > -0.4},
        "attn_bias": {"attn_bias": normal(heads, seqlen_q, extent).to(dtype)},
        "bias_grad": {
            "attn_bias": normal(heads, seqlen_q, extent).to(dtype),
            "needs_grad": True,
            "needs_bias_grad": True,
        },
        "key_ranges": {"key_ranges": torch.randint(61, (*q_axes, 2), generator=generator).sort().values.int()},
        "tree_mask": {"tree_mask": normal(2, seqlen_q, seqlen_q) > 0},
        "block_indices": {
            "block_indices": torch.randint(-1, blocks[1], (*q_axes, heads_k, 2), generator=generator).int(),
            "block_k": _BLOCK,
        },
        "block_mask": {"block_mask": normal(2, heads_k, *blocks) > -0.4, "block_q": _BLOCK, "block_k": _BLOCK},
    }
    for name, values in options.items():
        fields |= values if name in features else {}
    return Request.of(q, k, v, softmax_scale=head_dim**-0.5, **fields)
