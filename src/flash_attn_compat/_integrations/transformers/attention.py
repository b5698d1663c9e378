"""The attention function that transformers calls in each layer."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.attention.arguments import make_request, packed_layout
from ..._core.attention.op import ATTENTION
from ..._core.attention.parts import Layout
from .deferred import computed, source_of, tracing
from .packing import describing, sample_starts
from .patterns import CAUSAL, FULL, Pattern, Sequences
from .versions import release

_VERSION_4 = release() < (5, 0)
_WRONG_OFFSETS = (4, 54) <= release() < (4, 56)  # generate() makes them from the positions, which say it better
UNTRIED_FLAGS: set[type] = set()  # layers that transformers runs only on eager attention, which never reads is_causal
MASKED_WINDOWS: set[type] = set()  # layers whose window counts only through their mask
BESIDE_MAMBA: set[type] = set()  # layers of models whose state runs on through packed samples, whatever their positions


class Stored(NamedTuple):
    """Keys or values as they lie in a cache, with the arguments that say how to read them."""

    tensor: Tensor  # (batch or pages, slots, heads, head_dim)
    arguments: dict[str, Any]
    rotation: Tensor | None = None  # that the keys were multiplied by


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **extra: Any,
) -> tuple[Tensor, None]:
    """From (batch, heads, seqlen, head_dim) to (batch, seqlen, heads, head_dim). There are no weights to return."""
    for name in "head_mask", "output_attentions":
        if extra.get(name) is not None and extra[name] is not False:
            raise _refusal(name)
    if _VERSION_4 and attention_mask is not None and attention_mask.shape[2:] == (1, 1) and key.shape[2] > 1:
        raise _refusal("head_mask")  # which ViT passes in the mask's place
    if scaling is None and hasattr(module, "scale_attn_weights"):  # GPT-2 tells only its eager attention
        scaling = query.shape[-1] ** -0.5 if module.scale_attn_weights else 1.0
        scaling /= module.layer_idx + 1 if module.scale_attn_by_inverse_layer_idx else 1
    if is_causal is None:
        is_causal = type(module) not in UNTRIED_FLAGS and getattr(module, "is_causal", module is None)
    if type(module) in MASKED_WINDOWS and extra.get("cu_seq_lens_q") is None:
        extra.pop("sliding_window", None)
    if type(module) in BESIDE_MAMBA:
        extra.pop("position_ids", None)
    if _WRONG_OFFSETS and attention_mask is not None and extra.get("position_ids") is not None:
        extra.pop("cu_seq_lens_q", None)

    options = {
        "softmax_scale": scaling,
        "dropout_p": dropout if getattr(module, "training", True) else 0.0,
        "softcap": extra.get("softcap"),
        "s_aux": extra.get("s_aux"),
        "deterministic": extra.get("deterministic"),
    }
    pattern, offsets = _pattern(attention_mask, query, key.shape[2], is_causal, extra), extra.get("cu_seq_lens_q")
    by_offsets = offsets is not None and (attention_mask is None or pattern.queries != pattern.keys)
    by_offsets = by_offsets and _is_plain(pattern, extra) and pattern.ranges is None and pattern.tokens is None

    keys, values = source_of(key), source_of(value)
    if keys is None or values is None or ("block_table" in keys.arguments) != by_offsets:
        k, v = computed(key).transpose(1, 2), computed(value).transpose(1, 2)
        k = k if k.dtype == v.dtype else k.to(v.dtype)  # a norm or a rotary table in fp32 promotes q and k
    else:
        k, v, options = keys.tensor, values.tensor, options | keys.arguments | values.arguments
        query = query if keys.rotation is None else query.float() @ keys.rotation
    q = (query if query.dtype == value.dtype else query.to(value.dtype)).transpose(1, 2)

    if not by_offsets:
        return _attend(q, k, v, _packed(pattern, extra), options, extra), None
    of_q, of_k = (Sequences(extra.get(f"cu_seq_lens_{x}"), extra.get(f"max_length_{x}")) for x in "qk")  # type: ignore[arg-type]
    return _varlen(q, k, v, of_q, of_q if of_k.cu_seqlens is None else of_k, pattern, options), None


def _refusal(name: str) -> NotImplementedError:
    return NotImplementedError(f'flash_attn_compat cannot honour {name}; use attn_implementation="eager"')


def _pattern(mask: Tensor | None, query: Tensor, keys: int, is_causal: bool, extra: dict[str, Any]) -> Pattern:
    """The model's mask is the truth. The layer's flags count only where it gives none, or only its padding."""
    batch, _, queries, _ = query.shape
    pattern, indices = source_of(mask), extra.get("indices")
    if pattern is not None and (pattern.batch, pattern.queries) == (batch, queries) and mask.shape[-1] == keys:  # type: ignore[union-attr]
        return pattern if indices is None or indices is pattern.indices else replace(pattern, indices=indices)
    whole, pattern = pattern is not None and pattern.hides_nothing(), Pattern(batch, queries, keys, indices=indices)
    if whole:  # the model may have given it any sizes, since eager attention would have had no mask
        return pattern
    if mask is not None and mask.dim() != 2:
        return replace(pattern, dense=computed(mask) if mask.dim() == 4 else mask[:, None])
    if extra.get("block_indices") is not None:
        raise _refusal("block_indices without a mask")
    window = extra.get("sliding_window")
    left, right = FULL if window is None else window if isinstance(window, tuple) else (window - 1, window - 1)
    pattern.window = left, 0 if is_causal and indices is None else right
    if mask is None:
        return pattern
    if len(mask) != batch or mask.shape[1] < (keys if pattern.window == FULL else min(queries, keys)):
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}; it must have {batch} rows, "
            "and a column for every key, cached ones included"
        )
    # It is narrower than a static cache, and wider than a sliding one.
    return replace(pattern, keys=min(keys, mask.shape[1])).padded(mask[:, -keys:])


def _is_plain(pattern: Pattern, extra: dict[str, Any]) -> bool:
    """Whether nothing is indexed by a token's place in its row, which offsets would change."""
    return pattern.dense is pattern.indices is extra.get("position_bias") is extra.get("sinks") is None


def _packed(pattern: Pattern, extra: dict[str, Any]) -> Pattern:
    offsets, offsets_k = extra.get("cu_seq_lens_q"), extra.get("cu_seq_lens_k")
    if pattern.queries != pattern.keys or pattern.queries == 1:
        if offsets is not None and pattern.keys > 1:
            raise _refusal("cu_seq_lens_q beside a mask while there are cached keys")
        return pattern
    padded = pattern.tokens is not None or pattern.dense is not None or pattern.indices is not None
    if not (found := describing(extra, pattern.batch, pattern.queries, padded)):
        return pattern
    if not tracing() and found[1] in pattern.derived:  # a tensor's hash is its identity
        return pattern.derived[found[1]] or pattern
    if offsets is not None and offsets_k is not None and not tracing() and not offsets.equal(offsets_k):
        raise _refusal("a cu_seq_lens_k that differs from cu_seq_lens_q beside a mask")
    starts = sample_starts(*found, pattern.batch, pattern.queries, pattern.tokens)
    packed = None if starts is None else pattern.packed(starts)
    if not tracing():
        pattern.derived[found[1]] = packed
    return packed or pattern


def _attend(
    q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, options: dict[str, Any], extra: dict[str, Any]
) -> Tensor:
    bias, sinks, quantized = extra.get("position_bias"), extra.get("sinks"), "k_scale" in options
    if pattern.keys != k.shape[1]:
        k, v = k[:, : pattern.keys], v[:, : pattern.keys]
        options |= {name: options[name][:, : pattern.keys] for name in ("k_scale", "v_scale") if quantized}
    if _is_plain(pattern, extra) and not tracing():
        # Offsets cost the least, and every vendor's kernels take them.
        if pattern.sequences is not None and pattern.tokens is None and not quantized:
            return _varlen(q, k, v, pattern.sequences, pattern.sequences, pattern, options)
        if pattern.tokens is not None and pattern.ranges is None:
            if q.is_cpu and (lengths := _lengths(pattern)) and not _records(q, k, v, options["s_aux"]):
                return _run(q, k, v, window_size=pattern.window, layout=lengths, **options).out
            if not q.is_cpu and not quantized and (pattern.window in (FULL, CAUSAL) or pattern.spans()):
                return _unpadded(q, k, v, pattern, options)
    options |= pattern.arguments(q.device)
    if bias is not None:
        bias = bias[..., : pattern.keys]
        options["attn_bias"] = bias + options["attn_bias"] if "attn_bias" in options else bias
    if sinks is None:
        return _run(q, k, v, **options).out
    result = _run(q, k, v, needs_lse=True, **options)  # each query has a sink of its own, which takes its share
    return (result.out * (result.lse[..., None] - sinks).sigmoid().transpose(1, 2)).to(q.dtype)


def _run(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    return ATTENTION.run(make_request(q, k, v, **options))


def _varlen(
    q: Tensor, k: Tensor, v: Tensor, queries: Sequences, keys: Sequences, pattern: Pattern, options: dict[str, Any]
) -> Tensor:
    if (table := options.pop("block_table", None)) is None:
        k, v = k.flatten(0, -3), v.flatten(0, -3)
    offsets = queries.cu_seqlens.to(q.device), keys.cu_seqlens.to(q.device)
    layout = packed_layout(*offsets, queries.longest, keys.longest, block_table=table)
    out = _run(q.flatten(0, -3), k, v, window_size=pattern.window, layout=layout, **options).out
    return out.unflatten(0, q.shape[:-2])


def _lengths(pattern: Pattern) -> Layout[Tensor] | None:
    """The padding as a cache's lengths, unless that would move the diagonal."""
    if "lengths" not in pattern.derived:
        spans = pattern.spans()
        fits = spans and (pattern.window == FULL or bool((spans[1] == pattern.keys).all()))
        pattern.derived["lengths"] = Layout(cache_leftpad=spans[0], seqused_k=spans[1]) if spans and fits else None
    return pattern.derived["lengths"]


def _unpadded(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, options: dict[str, Any]) -> Tensor:
    """Lays the tokens end to end. To keep the diagonal, queries that are padding are left out too, and get zeros."""
    if "unpadded" not in pattern.derived:
        keys: Any = pattern.tokens
        queries = keys.new_ones(q.shape[:2]) if pattern.window == FULL else keys[:, pattern.keys - pattern.queries :]
        pattern.derived["unpadded"] = [(x.nonzero(as_tuple=True), Sequences.of(x.sum(1))) for x in (queries, keys)]
    (at_q, queries), (at_k, keys) = pattern.derived["unpadded"]
    at_q, at_k = (tuple(index.to(q.device) for index in at) for at in (at_q, at_k))
    out = _varlen(q[at_q], k[at_k], v[at_k], queries, keys, pattern, options)
    return out.new_zeros(*q.shape[:2], *out.shape[1:]).index_put_(at_q, out)


def _records(*tensors: Tensor | None) -> bool:
    """cache_leftpad has no gradient."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
