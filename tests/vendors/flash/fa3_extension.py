"""A CPU stand-in for FA3's extension, with the limits and the quirks of hopper/flash_api.cpp."""

import math

import torch

from .arithmetic import (
    Softmax,
    check_indices,
    check_operands,
    check_rotary,
    kernel,
    loaded,
    offsets_of,
    require,
    rotate,
    slots,
    unwritten,
)


def tokens(b, x, cu_seqlens, seqused):
    """The index of one sequence's tokens in x."""
    start, end = (0, x.shape[1]) if cu_seqlens is None else cu_seqlens[b : b + 2].tolist()
    span = slice(start, end if seqused is None else start + int(seqused[b]))
    return (b, span) if cu_seqlens is None else (span,)


def softmax_of(q, k, scale, softcap, left, right, chunk=0):
    offsets = offsets_of(len(q), len(k))
    visible = ((offsets >= -left) | (left < 0)) & ((offsets <= right) | (right < 0))
    if chunk:
        keys = torch.arange(len(k))
        visible &= keys // chunk == (keys - offsets) // chunk
    return Softmax(scale, softcap, visible)


def spoils(x, index):
    """On Hopper a tile of 128 tokens is loaded whole. 0 times a NaN just past the sequence is NaN."""
    *row, span = index
    end = span.stop if isinstance(span, slice) else int(span[-1]) + 1 if len(span) else 0
    row = [int(at[-1]) if torch.is_tensor(at) and len(at) else 0 if torch.is_tensor(at) else at for at in row]
    return torch.cuda.get_device_capability()[0] == 9 and end and x[(*row, slice(end, end + 64))].isnan().any()


def window(causal, left, right, seqlen_q, seqlen_k):
    return -1 if left >= seqlen_k - 1 else left, 0 if causal else -1 if right >= seqlen_q - 1 else right


def attend(
    q, k, v, k_new, v_new, qv, out, cu_q, cu_k, cu_new, used_q, used_k, max_q, max_k, table, rows, leftpad,
    cos, sin, positions, scale, causal, left, right, chunk, softcap, interleaved, sinks=None, descales=None,
):  # fmt: skip
    batch = len(q) if cu_q is None else len(cu_q) - 1
    check_operands(*(x for x in (q, k, v, k_new, v_new, qv, out) if x is not None))
    check_indices(batch + 1, cu_q, cu_k, cu_new)
    check_indices(batch, used_q, used_k, rows, leftpad, positions)
    check_indices(0 if table is None else len(table), table)
    require(
        cu_k is None or (table is None and rows is None), "If cu_seqlens_k is passed in, page table is not supported"
    )
    require(rows is not None or cu_k is not None or len(k if table is None else table) == batch, "batch_size_k differs")
    seqlen_k = max_k if cu_k is not None else k.shape[1] * (1 if table is None else table.shape[1])
    left, right = window(causal, left, right, q.shape[1] if cu_q is None else max_q, seqlen_k)
    if cos is not None:
        check_rotary(q, cos, sin)
        require(table is None or len(cos) >= seqlen_k, "cos/sin seqlen must be at least the seqlen of KV cache")
    out = unwritten(q.new_empty(*q.shape[:-1], v.shape[-1])) if out is None else out
    lse = unwritten(torch.empty(q.shape[:-1]))
    for b in range(batch):
        i, row = tokens(b, q, cu_q, used_q), b if rows is None else int(rows[b])
        queries, end = q[i], seqlen_k if used_k is None else int(used_k[b])
        if k_new is not None and len(queries):  # only a tile of queries stores keys, and only those that it sees
            new = tokens(b, k_new, cu_new, None)
            keys, old, end = k_new[new], end, end + len(k_new[new])
            if cos is not None:
                first, advance = old if positions is None else positions[b], left >= 0 or right >= 0 or chunk > 0
                keys = rotate(keys, cos, sin, first + torch.arange(len(keys)), interleaved)
                queries = rotate(queries, cos, sin, first + torch.arange(len(queries)) * advance, interleaved)
            seen = old if left < 0 else max(old, end - len(queries) - left)
            at = slots(row, seen, end, table, k.shape[1])
            k[at], v[at] = keys[seen - old :], v_new[new][seen - old :]
        if cu_k is None:
            j = slots(row, 0 if leftpad is None else int(leftpad[b]), end, table, k.shape[1])
        else:
            j = tokens(b, k, cu_k, used_k)
        softmax = softmax_of(queries, k[j], scale, softcap, left, right, chunk)
        keys, values = loaded(k, j, softmax), loaded(v, j, softmax)
        if descales is not None:
            q_descale, k_descale, v_descale = (x[b, :, None].double() for x in descales)
            keys, values = keys * q_descale * k_descale, values * v_descale
        out[i], row_lse = softmax.forward(queries, keys, values, None if qv is None else qv[i], sinks)
        lse[i] = row_lse.T
        by_token = table is not None and (leftpad is not None or k_new is not None or k.shape[1] < 64)
        first = int(softmax.visible.any(0).byte().argmax()) // 128 * 128 if softmax.visible.any() else len(keys)
        if torch.cuda.get_device_capability()[0] == 9 and (
            v[j][first:].isnan().any() or (not by_token and spoils(v, j))
        ):
            unwritten(out[i])
    return out, lse.mT.contiguous()


def differentiate(dout, q, k, v, out, lse, dq, dk, dv, cu_q, cu_k, used_q, used_k, scale, causal, left, right, softcap):
    batch = len(q) if cu_q is None else len(cu_q) - 1
    check_operands(dout, q, k, v, out, dq, dk, dv)
    check_indices(batch + 1, cu_q, cu_k)
    check_indices(batch, used_q, used_k)
    require(lse.is_contiguous(), "the kernel takes the LSE as a bare pointer")
    lse = lse.masked_fill(lse == -math.inf, 0).mT
    for b in range(batch):
        i, j = tokens(b, q, cu_q, used_q), tokens(b, k, cu_k, used_k)
        softmax = softmax_of(q[i], k[j], scale, softcap, left, 0 if causal else right)
        dq[i], dk[j], dv[j] = softmax.backward(q[i], k[j], v[j], out[i], dout[i], lse[i].T)
        if spoils(q, i) or spoils(dout, i) or spoils(k, j) or spoils(v, j):
            unwritten(dq[i]), unwritten(dk[j])


@kernel
def fwd(
    q, k, v, k_new, v_new, qv, out, cu_q, cu_k, cu_new, used_q, used_k, max_q, max_k, table, rows, leftpad,
    cos, sin, positions, q_descale, k_descale, v_descale, scale, causal, left, right, chunk, softcap, interleaved,
    metadata, num_splits, pack_gqa, sm_margin,
):  # fmt: skip
    size, size_v = q.shape[-1], v.shape[-1]
    require(size <= 256 and size % 8 == size_v % 8 == 0, "head_size should be a multiple of 8, and at most 256")
    if size != size_v:
        allowed = (128 < size <= 192 and 96 < size_v <= 128) or (size <= 64 and size_v <= 512)
        require(allowed and torch.cuda.get_device_capability()[0] == 9, "this V headdim is not supported")
    require(qv is None or (size <= 64 and size_v >= 256), "q_v is only supported for head_size <= 64, hdim_v >= 256")
    require(num_splits <= 256, "num_splits > 256 not supported")
    descales = None
    if q.dtype == torch.float8_e4m3fn:  # the other kernels ignore the descales
        require(torch.cuda.get_device_capability()[0] == 9, "fp8 needs Hopper")
        require(k.dtype == v.dtype == q.dtype and size % 16 == size_v % 16 == 0, "head_size should be a multiple of 16")
        shape = (len(q) if cu_q is None else len(cu_q) - 1, k.shape[-2])
        descales = [torch.ones(shape) if x is None else x for x in (q_descale, k_descale, v_descale)]
        require(all(x.shape == shape and x.dtype == torch.float32 for x in descales), "descales must be fp32 (b, h_k)")
        q, k, v = (x.bfloat16() for x in (q, k, v))
    results = attend(
        q, k, v, k_new, v_new, qv, out, cu_q, cu_k, cu_new, used_q, used_k, max_q, max_k, table, rows, leftpad,
        cos, sin, positions, scale, causal, left, right, chunk, softcap, interleaved, descales=descales,
    )  # fmt: skip
    return *results, None, None


@kernel
def bwd(
    dout, q, k, v, out, lse, dq, dk, dv, cu_q, cu_k, used_q, used_k, max_q, max_k, scale, causal, left, right,
    softcap, deterministic, sm_margin,
):  # fmt: skip
    widest = max(q.shape[-1], v.shape[-1])
    require(widest <= (192 if deterministic else 256), "backward is not supported for this head size")
    differentiate(dout, q, k, v, out, lse, dq, dk, dv, cu_q, cu_k, used_q, used_k, scale, causal, left, right, softcap)
    return dq, dk, dv, None


class Early:
    """The extension of the 2.7.4 tree: no qv, rotary positions, chunks or V head size, and an unused sink length."""

    @staticmethod
    def fwd(*a):
        require(a[0].shape[-1] == a[2].shape[-1], "v must have the head size of q")
        return fwd(*a[:5], None, *a[5:18], None, *a[18:28], None, *a[28:])

    @staticmethod
    def bwd(*a):
        return bwd(*a[:19], *a[20:])
