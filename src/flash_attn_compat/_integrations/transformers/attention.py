"""The attention function that transformers calls in each layer."""

import warnings
from typing import Any

import torch
from torch import Tensor

from ..._core.attention.arguments import make_request
from ..._core.attention.op import ATTENTION
from .masks import Padding, exporting, packing

# Arguments that some models add, which change the result and which we have no way to honour.
_REFUSED = frozenset({"head_mask", "indices", "block_indices", "block_table", "sinks"})


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    s_aux: Tensor | None = None,
    **extra: Any,
) -> tuple[Tensor, None]:
    """From (batch, heads, seqlen, head_dim) to (batch, seqlen, heads, head_dim). There are no weights to return."""
    for name in _REFUSED.intersection(extra):
        if extra[name] is not None:
            raise NotImplementedError(f'flash_attn_compat cannot honour {name}; use attn_implementation="eager"')
    if extra.get("output_attentions"):
        warnings.warn(
            'flash_attn_compat has no attention weights to output; use attn_implementation="eager"', stacklevel=2
        )
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if extra.get("position_bias") is not None or (attention_mask is not None and attention_mask.dim() != 2):
        plain = softcap is None and s_aux is None
        return _dense_mask(module, query, key, value, attention_mask, plain, dropout, scaling, is_causal, extra)

    if query.dtype != value.dtype:  # a norm or a rotary table in fp32 promotes q and k
        query, key = query.to(value.dtype), key.to(value.dtype)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    padding = None if attention_mask is None else Padding.of(attention_mask)
    if padding is not None:
        sliding_window = padding.window if sliding_window is None else sliding_window
        if padding.slots < k.shape[1]:
            k, v = k[:, : padding.slots], v[:, : padding.slots]
    options: dict[str, Any]
    options = {"softmax_scale": scaling, "causal": is_causal, "softcap": softcap, "dropout_p": dropout, "s_aux": s_aux}
    if isinstance(sliding_window, tuple):
        options["window_size"] = sliding_window
    elif sliding_window is not None and (exporting() or sliding_window < k.shape[1]):
        options["window_size"] = (sliding_window - 1, sliding_window - 1)
    if extra.get("deterministic"):
        options["deterministic"] = True

    if padding is not None and not padding.full:
        return _padded(q, k, v, padding, options), None
    cu_seqlens_q, cu_seqlens_k = extra.get("cu_seq_lens_q"), extra.get("cu_seq_lens_k")
    longest_q, longest_k = extra.get("max_length_q"), extra.get("max_length_k")
    if (
        cu_seqlens_q is None
        and 1 < q.shape[1] == k.shape[1]
        and (packed := packing(extra.get("position_ids"), *q.shape[:2]))
    ):
        cu_seqlens_q, longest_q = cu_seqlens_k, longest_k = packed
    if cu_seqlens_q is None:
        return ATTENTION.run(make_request(q, k, v, **options)).out, None
    request = make_request(
        q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1),
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k,
        max_seqlen_q=longest_q, max_seqlen_k=longest_k, **options,
    )  # fmt: skip
    return ATTENTION.run(request).out.unflatten(0, q.shape[:2]), None


def _padded(q: Tensor, k: Tensor, v: Tensor, padding: Padding, options: dict[str, Any]) -> Tensor:
    # Without a diagonal this may be cross-attention, where the mask says nothing about the queries.
    aligned = bool(options["causal"]) or "window_size" in options
    if padding.mask.shape != k.shape[:2] or (aligned and q.shape[1] > k.shape[1]):
        raise ValueError(
            f"attention_mask has shape {tuple(padding.mask.shape)}; it must have {len(k)} rows, "
            "and a column for every key, cached ones included"
        )
    if exporting():
        return _compacted(q, k, v, padding.mask, aligned, options)
    if q.is_cpu and padding.spans is not None:
        starts, ends, ends_early = padding.spans
        if starts is None or not _records(q, k, v, options["s_aux"]):  # cache_leftpad has no gradient
            # The kernel skips the padding where it lies, so nothing is copied.
            used_q = (ends - (k.shape[1] - q.shape[1])).clamp(min=0) if aligned and ends_early else None
            request = make_request(q, k, v, cache_leftpad=starts, seqused_k=ends, seqused_q=used_q, **options)
            return ATTENTION.run(request).out
    queries, keys = padding.tokens(q.shape[1], aligned), padding.tokens(k.shape[1])
    request = make_request(
        q[queries.places], k[keys.places], v[keys.places],
        cu_seqlens_q=queries.cu_seqlens, cu_seqlens_k=keys.cu_seqlens,
        max_seqlen_q=queries.longest, max_seqlen_k=keys.longest, **options,
    )  # fmt: skip
    out = ATTENTION.run(request).out
    return out.new_zeros(*q.shape[:2], *out.shape[1:]).index_put_(queries.places, out)


def _compacted(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, aligned: bool, options: dict[str, Any]) -> Tensor:
    """Moves each row's tokens to its front, which changes no shape and reads nothing on the host."""
    places, used_k = _front_first(mask)
    k, v = (torch.zeros_like(x).scatter(1, places.expand_as(x), x) for x in (k, v))
    if not aligned:
        return ATTENTION.run(make_request(q, k, v, seqused_k=used_k, **options)).out
    places, used_q = _front_first(mask[:, mask.shape[1] - q.shape[1] :])
    q = torch.zeros_like(q).scatter(1, places.expand_as(q), q)
    out = ATTENTION.run(make_request(q, k, v, seqused_q=used_q, seqused_k=used_k, **options)).out
    return out.gather(1, places.expand_as(out))


def _front_first(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Each slot's new place, as (batch, slots, 1, 1), and each row's number of tokens."""
    tokens = mask.long().cumsum(1)
    places = torch.where(mask, tokens, tokens[:, -1:] + (~mask).long().cumsum(1)) - 1
    return places[..., None, None], tokens[:, -1].int()


def _records(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _dense_mask(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    plain: bool,
    dropout: float,
    scaling: float | None,
    is_causal: bool,
    extra: dict[str, Any],
) -> tuple[Tensor, None]:
    """A value for every query-key pair is beyond flash attention, so transformers' SDPA takes the call."""
    from transformers import AttentionInterface

    if not plain or (mask is not None and mask.dim() != 4):
        raise NotImplementedError(
            "flash_attn_compat cannot join a dense attention_mask or position_bias with softcap, sinks or a 2-D mask; "
            'use attn_implementation="eager"'
        )
    warnings.warn("a 4-D attention_mask or position_bias runs on PyTorch's SDPA, not flash_attn_compat", stacklevel=3)
    is_causal = is_causal and mask is None  # a dense mask holds the diagonal
    sdpa = AttentionInterface()["sdpa"]
    return sdpa(module, query, key, value, mask, dropout=dropout, scaling=scaling, is_causal=is_causal, **extra)
