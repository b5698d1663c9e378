"""FlashAttention-4's and vLLM's spellings of our masks, as fields of a request. Nothing is read on the host."""

from typing import Any

import torch
from torch import Tensor

from ..attention.request import Request, batch_size
from ..attention.sequences import locate_tokens
from ..checks import INDICES, check_device, check_dtype, check_shape
from ..dispatch.tensors import check_readable

NEEDS_REAL_FA4 = (
    "{} needs the real FlashAttention-4 and its GPU, because only it can run a CuTe function. Elsewhere, pass what a "
    "mask_mod computes as attn_mask or key_ranges, and what a score_mod adds as attn_bias, to "
    "flash_attn_compat.flash_attn_func; or use flash_attn_compat.flex_attention"
)


def gathered_keys(request: Request, indices: Any, valid_length: Any = None) -> dict[str, Any]:
    """`gather_kv_indices`, which all heads share, with the count of valid ones for each query if that is given."""
    q = request.q
    tokens = dict(zip(("batch", "seqlen_q") if q.dim() == 4 else ("total_q",), q.shape, strict=False))
    _check_indices("gather_kv_indices", indices, q, **tokens, topk=None)
    if valid_length is not None:
        _check_indices("gather_kv_valid_length", valid_length, q, **tokens)
        indices = indices.where(torch.arange(indices.shape[-1], device=q.device) < valid_length[..., None], -1)
    return {"block_indices": indices.unsqueeze(-2), "block_k": 1}


def shared_keys(request: Request) -> dict[str, Any]:
    """Beside gathered keys, vLLM lets packed sequences overlap. They become stretches of a cache with one row."""
    offsets, lengths = request.layout.cu_seqlens_k, request.layout.seqused_k
    if offsets is None or lengths is None or request.layout.block_table is not None:
        return {}
    batch = batch_size(request.q, request.layout.cu_seqlens_q)
    _check_indices("cu_seqlens_k", offsets, request.q, **{"batch + 1": batch + 1})
    _check_indices("seqused_k", lengths, request.q, batch=batch)
    starts = offsets[:-1]
    return {
        "k": request.k[None], "v": request.v[None], "cu_seqlens_k": None, "cache_batch_idx": torch.zeros_like(starts),
        "cache_leftpad": starts, "seqused_k": starts + lengths,
    }  # fmt: skip


def causal_sequences(request: Request, dynamic_causal: Any) -> dict[str, Any]:
    """`dynamic_causal`, which is nonzero for each causal sequence of a packed batch."""
    q, offsets = request.q, request.layout.cu_seqlens_q
    assert offsets is not None
    _check_indices("cu_seqlens_q", offsets, q, **{"batch + 1": None})
    check_readable("dynamic_causal", dynamic_causal)
    check_device("dynamic_causal", dynamic_causal, q.device)
    check_dtype("dynamic_causal", dynamic_causal, (*INDICES, torch.bool))
    check_shape("dynamic_causal", dynamic_causal, batch=offsets.shape[0] - 1)
    sequence, position = locate_tokens(offsets, q.shape[0])
    seqlens_k = _key_lengths(request)[sequence]
    causal_end = (position + 1 + seqlens_k - offsets.diff()[sequence]).clamp(min=0)
    end = causal_end.where(dynamic_causal[sequence] != 0, seqlens_k)
    return {"key_ranges": torch.stack([torch.zeros_like(end), end], -1)}


def listed_blocks(request: Request, lists: Any) -> dict[str, Any]:
    """`block_sparse_tensors`. Without a mask_mod, a query sees the whole of the blocks in both lists."""
    if not hasattr(lists, "mask_block_idx"):
        raise TypeError(f"block_sparse_tensors is of type {type(lists).__name__}; it must be BlockSparseTensorsTorch")
    if getattr(lists, "block_size", None) is None:
        raise ValueError("block_sparse_tensors has no block_size; it needs the pair (queries, keys) of a block")
    (block_q, block_k), q, layout = lists.block_size, request.q, request.layout
    slots = request.k.shape[-3] * (1 if layout.block_table is None else layout.block_table.shape[-1])
    longest = zip((q.shape[-3], slots), (layout.max_seqlen_q, layout.max_seqlen_k), (block_q, block_k), strict=True)
    q_blocks, k_blocks = (-(-(room if bound < 0 else bound) // size) for room, bound, size in longest)
    kept = None
    for kind in "mask", "full":
        counts, indices = getattr(lists, f"{kind}_block_cnt"), getattr(lists, f"{kind}_block_idx")
        if counts is None:
            continue
        if getattr(lists, "cu_total_m_blocks", None) is not None:
            counts, indices = _by_sequence(request, lists, counts, indices, q_blocks, k_blocks)
        name = f"block_sparse_tensors.{kind}_block"
        _check_indices(f"{name}_cnt", counts, q, batch=None, heads=None, q_blocks=q_blocks)
        _check_indices(f"{name}_idx", indices, q, batch=None, heads=None, q_blocks=q_blocks, blocks=None)
        chosen = listed(counts, indices, indices, k_blocks)
        kept = chosen if kept is None else kept | chosen
    return {"block_mask": kept, "block_q": block_q, "block_k": block_k}


def listed(counts: Tensor | None, indices: Tensor | None, like: Tensor, blocks: int) -> Tensor:
    """Whether each block of keys is among a row's first `counts` indices, as (batch, heads, rows, blocks)."""
    if counts is None or indices is None:
        return like.new_zeros(*like.shape[:3], blocks, dtype=torch.bool)
    is_used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    columns = indices.long().where(is_used & (indices >= 0) & (indices < blocks), blocks)  # or else a spare column
    return is_used.new_zeros(*columns.shape[:-1], blocks + 1).scatter(-1, columns, True)[..., :blocks]


def _by_sequence(
    request: Request, lists: Any, counts: Tensor, indices: Tensor, q_blocks: int, k_blocks: int
) -> tuple[Tensor, Tensor]:
    """From the flat lists of a packed batch, in which each row of a sequence has room for all its key blocks."""
    first_rows, device = lists.cu_total_m_blocks, request.q.device
    widths = -(-_key_lengths(request) // lists.block_size[1])
    starts = first_rows[:-1] * widths if lists.cu_block_idx_offsets is None else lists.cu_block_idx_offsets[:-1]
    row = torch.arange(q_blocks, device=device)
    rows = (first_rows[:-1, None] + row).clamp(max=counts.shape[-1] - 1)
    places = (starts[:, None] + row * widths[:, None])[..., None] + torch.arange(k_blocks, device=device)
    return counts[:, rows].transpose(0, 1), indices[:, places.clamp(max=indices.shape[-1] - 1)].transpose(0, 1)


def _key_lengths(request: Request) -> Tensor:
    layout, batch = request.layout, batch_size(request.q, request.layout.cu_seqlens_q)
    if layout.seqused_k is not None:
        _check_indices("seqused_k", layout.seqused_k, request.q, batch=batch)
        return layout.seqused_k
    if layout.cu_seqlens_k is None:
        return torch.full((batch,), request.k.shape[-3], device=request.q.device)
    _check_indices("cu_seqlens_k", layout.cu_seqlens_k, request.q, **{"batch + 1": batch + 1})
    return layout.cu_seqlens_k.diff()


def _check_indices(name: str, x: Any, q: Tensor, **axes: int | None) -> None:
    check_readable(name, x)
    check_device(name, x, q.device)
    check_dtype(name, x, INDICES)
    check_shape(name, x, **axes)
