"""npu_block_sparse_attention and its backward."""

import torch

from .machine import MACHINE, require, undefined
from .softmax import per_query_head, transposed, weights


def forward(a):
    _check(a, (64, 128), (torch.int8,))
    require(a.inner_precise in ((0, 4) if MACHINE.chip == "950" else (0,)), "the chip takes this inner_precise")
    out, lse = undefined(*a.query.shape, dtype=a.query.dtype), undefined(*a.query.shape[:-1], 1)
    for scores, hidden, (_, result, row_lse), (_, v) in _sequences(a, [out, lse], []):
        probabilities, top, total = weights(scores, hidden)
        result[:] = probabilities @ per_query_head(v, len(scores))
        if a.softmax_lse_flag:
            row_lse[:] = top + total.log()
    return out, lse


def backward(a):
    _check(a, (128,), (torch.bool, torch.uint8))
    require(MACHINE.chip != "950", "no backward is documented for the 950")
    require(a.q_input_layout == "BNSD" and a.key.shape[1] == a.query.shape[1], "CANN 9.0 has no TND or GQA backward")
    require(a.d_out.shape == a.attention_out.shape == a.query.shape, "d_out has the output's shape")
    require(a.d_out.dtype == a.attention_out.dtype == a.query.dtype, "d_out has the output's dtype")
    require((a.softmax_lse.shape, a.softmax_lse.dtype) == ((*a.query.shape[:-1], 1), torch.float32), "the LSE")
    dq, dk, dv = (undefined(*x.shape, dtype=x.dtype) for x in (a.query, a.key, a.value))
    for scores, hidden, like_q, like_k in _sequences(a, [a.attention_out, a.d_out, a.softmax_lse, dq], [dk, dv]):
        (q, out, dout, lse, dq_b), (k, v, dk_b, dv_b) = like_q, like_k
        probabilities = (scores.masked_fill(hidden, -torch.inf) - lse).exp()
        dq_b[:], dk_b[:], dv_b[:] = transposed(q, k, v, out, dout, probabilities, a.scale_value)
    return dq, dk, dv


def _check(a, sizes, mask_dtypes):
    q, k, mask = a.query, a.key, a.block_sparse_mask
    require(tuple(map(int, MACHINE.cann.split(".")[:2])) >= (9, 0), "the kernel needs CANN 9.0")
    require(a.q_input_layout == a.kv_input_layout in ("TND", "BNSD") and q.dim() == len(a.q_input_layout), "layout")
    require(q.dtype == k.dtype == a.value.dtype and q.dtype in (torch.float16, torch.bfloat16), "one 16-bit dtype")
    require(k.shape == a.value.shape and q.shape[-1] == k.shape[-1] in sizes, f"D is one of {sizes}")
    group, rest = divmod(q.shape[1], k.shape[1])
    require(a.num_key_value_heads == k.shape[1] and not rest and group < 128 and 128 % group == 0, "the head counts")
    require(a.block_shape[0] > 0 and a.block_shape[1] % 128 == 0, "a block's keys are a multiple of 128")
    lengths = a.actual_seq_lengths, a.actual_seq_lengths_kv
    blocks = [-(-max(side) // size) for side, size in zip(lengths, a.block_shape, strict=True)]
    require(mask.shape == (len(lengths[0]), q.shape[1], *blocks), "the mask's shape")
    require(mask.dtype in mask_dtypes, f"the mask's dtype is one of {mask_dtypes}")
    require(mask.min() >= 0 and mask.max() <= 1, "the mask holds 0 and 1")
    for side, x in zip(lengths, (q, k), strict=True):
        require(min(side) > 0, "no sequence is empty")
        require(sum(side) == len(x) if x.dim() == 3 else max(side) <= x.shape[2], "lengths are per sequence")


def _sequences(a, like_q, like_k):
    def views(tensors, lengths, b):
        if a.q_input_layout == "BNSD":
            return [x[b, :, : lengths[b]] for x in tensors]
        return [x.split(lengths)[b].transpose(0, 1) for x in tensors]

    for b, mask in enumerate(a.block_sparse_mask):
        q_side = views([a.query, *like_q], a.actual_seq_lengths, b)
        k_side = views([a.key, a.value, *like_k], a.actual_seq_lengths_kv, b)
        scores = q_side[0].float() @ per_query_head(k_side[0], len(mask)).mT * a.scale_value
        kept = mask.repeat_interleave(a.block_shape[0], 1).repeat_interleave(a.block_shape[1], 2)
        hidden = kept[:, : scores.shape[1], : scores.shape[2]] == 0
        require(not hidden.all(-1).any(), "every block of queries keeps a block of keys")
        yield scores, hidden, q_side, k_side
