"""The features that a call can ask for, and a backend can declare."""

from collections.abc import Callable

import torch

from ..dispatch.backend import Feature
from .request import AnyCall


def _stores(dtype: torch.dtype) -> Callable[[AnyCall], bool]:
    return lambda call: dtype in (call.k.dtype, call.v.dtype)


FEATURES = {
    "varlen": Feature(
        "varlen", lambda call: call.layout.cu_seqlens_q is not None or call.layout.cu_seqlens_k is not None
    ),
    "causal": Feature("causal", lambda call: call.mask.window_right == 0),
    "window": Feature("window_size", lambda call: call.mask.window_left >= 0 or call.mask.window_right > 0),
    "attention_chunk": Feature("attention_chunk", lambda call: call.mask.attention_chunk > 0),
    "gqa": Feature("GQA", lambda call: call.heads != call.heads_k),
    "head_dim_v": Feature("a V head size of its own", lambda call: call.head_dim != call.head_dim_v),
    "softcap": Feature("softcap", lambda call: call.scores.softcap > 0),
    "alibi": Feature("alibi_slopes", lambda call: call.scores.alibi_slopes is not None),
    "sinks": Feature("s_aux", lambda call: call.scores.s_aux is not None),
    "dropout": Feature("dropout", lambda call: call.scores.dropout_p > 0),
    "dropout_mask": Feature("returning the dropout mask", lambda call: call.options.needs_dropout_mask),
    "lse": Feature("returning the LSE", lambda call: call.options.needs_lse),
    "backward": Feature("the backward pass", lambda call: call.options.needs_grad),
    "deterministic": Feature("deterministic=True", lambda call: call.options.needs_grad and call.options.deterministic),
    "seqused_q": Feature("seqused_q", lambda call: call.layout.seqused_q is not None),
    "seqused_k": Feature("cache_seqlens or seqused_k", lambda call: call.layout.seqused_k is not None),
    "leftpad": Feature("cache_leftpad", lambda call: call.layout.cache_leftpad is not None, False),
    "batch_idx": Feature("cache_batch_idx", lambda call: call.layout.cache_batch_idx is not None, False),
    "paged": Feature("a paged cache (block_table)", lambda call: call.layout.block_table is not None, False),
    "int8": Feature("an int8 cache", _stores(torch.int8), False),
    "int4": Feature("an int4 cache", _stores(torch.int32), False),
    "fp8": Feature("an fp8 cache", _stores(torch.float8_e4m3fn), False),
    "qv": Feature("qv", lambda call: call.qv is not None, False),
    "descale": Feature(
        "descaling", lambda call: call.storage.qk_descale is not None or call.storage.v_descale is not None, False
    ),
    "attn_mask": Feature("attn_mask", lambda call: call.mask.attn_mask is not None),
    "attn_bias": Feature("attn_bias", lambda call: call.scores.attn_bias is not None),
    "bias_grad": Feature("the gradient of attn_bias", lambda call: call.options.needs_bias_grad),
    "key_ranges": Feature("key_ranges", lambda call: call.mask.key_ranges is not None),
    "tree_mask": Feature("tree_mask", lambda call: call.mask.tree_mask is not None),
    "block_indices": Feature("block_indices", lambda call: call.mask.block_indices is not None),
    "block_mask": Feature("block_mask", lambda call: call.mask.block_mask is not None),
}
_INFERENCE_ONLY = tuple(feature for feature in FEATURES.values() if not feature.has_gradient)


def features_of(call: AnyCall) -> list[str]:
    return [name for name, feature in FEATURES.items() if feature.used_by(call)]


def has_tensor_masks(call: AnyCall) -> bool:
    mask = call.mask
    return any(x is not None for x in (mask.attn_mask, mask.key_ranges, mask.tree_mask, call.scores.attn_bias))


def without_gradient(call: AnyCall) -> list[str]:
    """The parts of a call that are for inference only."""
    found = [feature.title for feature in _INFERENCE_ONLY if feature.used_by(call)]
    return [*found, "flash_attn_with_kvcache"] if call.layout.from_cache else found
