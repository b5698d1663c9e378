"""CPU kernels for PyTorch's GPU attention operators, registered under their real schemas.

They enforce the limits and reproduce the quirks that PyTorch's C++ source shows, and leave NaN wherever the real
kernels leave memory unwritten. They share no code with the package.
"""

import math
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

calls = []  # (operator, q, k, v) of each call


class Sequence(NamedTuple):
    q: tuple  # index of its queries in the leading axes
    k: tuple
    lse: tuple
    left: int
    right: int | None
    aligned: bool = True  # bottom-right
    bias: torch.Tensor | None = None


@contextmanager
def installed():
    kernels = {
        "_flash_attention_forward": flash_forward,
        "_flash_attention_backward": flash_backward,
        "_efficient_attention_forward": efficient_forward,
        "_efficient_attention_backward": efficient_backward,
        "_scaled_dot_product_flash_attention": sdpa_forward,
        "_scaled_dot_product_flash_attention_backward": sdpa_backward,
        "_scaled_dot_product_cudnn_attention": cudnn_forward,
        "_scaled_dot_product_cudnn_attention_backward": cudnn_backward,
    }
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in kernels.items():
            library.impl(name, _unobserved(kernel), "CPU")
        calls.clear()
        yield


def _unobserved(kernel):
    def run(*args, **kwargs):
        calls.append((kernel.__name__, *args[kernel.__name__.endswith("backward") :][:3]))
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return kernel(*args, **kwargs)

    return run


def metal(q, k, v, attn_mask=None, *, is_causal, scale, enable_gqa):
    """SDPA on MPS in torch 2.13. It refuses the calls that miss both of its kernels."""
    calls.append(("metal", q, k, v))
    queries, width = q.shape[2:]
    assert q.dtype == k.dtype == v.dtype and width == v.shape[3] and scale > 0
    assert q.stride(3) == k.stride(3) == v.stride(3) == 1 and (enable_gqa or q.shape[1] == k.shape[1])
    assert not (torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)))
    assert attn_mask is None or (attn_mask.dtype == q.dtype and not is_causal)
    with _disable_current_modes():
        if queries <= 8:
            assert width in (64, 96, 128, 256) and queries <= k.shape[2]
        else:
            assert width in (32, 64, 72, 80, 96, 128, 256)
            q, scale = q * torch.tensor(scale / math.log(2), dtype=q.dtype), math.log(2)  # rounded twice
        sequences = [
            Sequence((b,), (b,), (b,), -1, 0 if is_causal else None, False, None if attn_mask is None else attn_mask[b])
            for b in range(len(q))
        ]
        inputs = (x.transpose(1, 2) for x in (q, k, v))
        return _forward(*inputs, torch.empty(q.shape[:3]), sequences, scale, 0.0, None, math.inf).transpose(1, 2)


def flash_forward(
    q, k, v, cu_q, cu_k, max_q, max_k, dropout_p, causal, debug, scale=None,
    window_size_left=-1, window_size_right=-1, seqused_k=None, block_table=None,
):  # fmt: skip
    _check_flash(q, k, v)
    assert not debug
    if cu_q is not None and max_q == 1 and q.shape[1] > k.shape[-2] and window_size_left < 0:
        assert cu_q.tolist() == list(range(len(q) + 1)), "the operator reshapes q to one query for each sequence"
    layout = (cu_q, cu_k, max_q, max_k, causal, window_size_left, window_size_right, seqused_k, block_table)
    lse = torch.full((*q.shape[:-3], q.shape[-2], q.shape[-3]), math.nan)
    state = torch.randint(2**40, (2,))
    out = _forward(q, k, v, lse, _flash_sequences(q, k, *layout), scale, dropout_p, state, empty=math.inf)
    if block_table is not None:  # the paged kernel writes the LSE in layouts that the host does not read
        _check_early_exits(q, cu_q, max_q, seqused_k)
        lse.fill_(math.nan)
    return out, lse, state.view(torch.uint64), torch.empty((), dtype=torch.uint64), q.new_empty(0)


def _check_early_exits(q, cu_q, max_q, seqused_k):
    """For a sequence without keys, the paged kernel writes the LSE where a padded batch would have it."""
    for b, (queries, keys) in enumerate(zip(cu_q.diff(), seqused_k, strict=True)):
        assert keys or not queries or (b + 1) * max_q <= len(q), "a write past the end of the LSE"


def flash_backward(
    dout, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout_p, causal, state, unused, scale=None,
    window_size_left=-1, window_size_right=-1,
):  # fmt: skip
    _check_flash(q, k, v, out, dout)
    assert state.dtype == torch.uint64 and state.shape == (2,)
    assert lse.is_contiguous() and lse.dtype == torch.float32 and not (lse == -math.inf).any()
    found = _flash_sequences(q, k, cu_q, cu_k, max_q, max_k, causal, window_size_left, window_size_right)
    return _backward(q, k, v, out, lse, dout, found, scale, dropout_p, state.view(torch.int64), writes_keyless=True)


def efficient_forward(
    q, k, v, bias, cu_q, cu_k, max_q, max_k, dropout_p, mask_type, with_lse=False, scale=None, seqlen_k=None
):
    _check_efficient(q, k, v, bias, cu_q, dropout_p)
    max_q = q.shape[1] if cu_q is None else max_q
    batch = len(q) if cu_q is None else len(cu_q) - 1
    lse = torch.full((batch, q.shape[2], _lse_length(max_q) * with_lse), math.nan)
    state = torch.randint(2**40, (2,))
    found = _efficient_sequences(q, k, bias, cu_q, cu_k, max_q, mask_type, seqlen_k)
    return _forward(q, k, v, lse, found, scale, dropout_p, state, empty=None), lse / _lse_unit(), *state, max_q, 0


def efficient_backward(
    dout, q, k, v, bias, out, cu_q, cu_k, max_q, max_k, lse, dropout_p, seed, offset, mask_type, bias_grad,
    scale=None, num_splits_key=None,
):  # fmt: skip
    _check_efficient(q, k, v, bias, cu_q, dropout_p)
    assert 0 < max_q <= q.shape[1] and 0 < max_k <= k.shape[1] and not bias_grad
    assert num_splits_key is None or not torch.version.hip, "AOTriton refuses num_splits_key"
    assert out.is_contiguous() and out.dtype == dout.dtype == q.dtype and out.shape == dout.shape
    assert lse.is_contiguous() and lse.dtype == torch.float32 and lse.shape[-1] == _lse_length(max_q)
    found = _efficient_sequences(q, k, bias, cu_q, cu_k, max_q, mask_type)
    for sequence in found:
        assert (lse[sequence.lse[0], :, sequence.lse[-1].stop :] == math.inf).all(), "the LSE is padded with +inf"
        assert len(k[sequence.k]) <= max_k
    state, lse = torch.stack([seed, offset]), lse * _lse_unit()
    return *_backward(q, k, v, out, lse, dout, found, scale, dropout_p, state, writes_keyless=False), None


def sdpa_forward(q, k, v, dropout_p=0.0, causal=False, debug=False, scale=None):
    """The flash kernel of ROCm and XPU."""
    _check_sdpa_flash(q, k, v)
    out, lse = _heads_first_forward(q, k, v, dropout_p, causal, scale)
    return out, lse / _lse_unit(), None, None, q.shape[2], k.shape[2], None, None, None


def sdpa_backward(dout, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout_p, causal, seed, offset, scale=None):
    _check_sdpa_flash(q, k, v, out, dout)
    assert lse.is_contiguous() and (max_q, max_k) == (q.shape[2], k.shape[2])
    return _heads_first_backward(dout, q, k, v, out, lse * _lse_unit(), causal, scale)


def cudnn_forward(q, k, v, bias, with_lse, dropout_p=0.0, causal=False, debug=False, scale=None):
    _check_aligned(q, k, v)
    assert bias is None and q.dtype.itemsize == 2
    out, lse = _heads_first_forward(q, k, v, dropout_p, causal, scale)
    return out, lse[..., None] if with_lse else None, None, None, q.shape[2], k.shape[2], None, None, None


def cudnn_backward(dout, q, k, v, out, lse, seed, offset, bias, cu_q, cu_k, max_q, max_k, p, causal, scale=None):
    _check_aligned(q, k, v, out, dout)
    assert lse.shape == (*q.shape[:3], 1) and lse.is_contiguous() and dout.stride() == out.stride() and not p
    assert _memory_order(out) == _memory_order(q), "SDPA shares the cached graph, whose key lacks the strides of out"
    return _heads_first_backward(dout, q, k, v, out, lse[..., 0], causal, scale)


def _memory_order(x):
    return sorted((axis for axis, size in enumerate(x.shape) if size > 1), key=x.stride)


def _top_left(q, causal):
    return [Sequence((b,), (b,), (b,), -1, 0 if causal else None, False) for b in range(len(q))]


def _heads_first_forward(q, k, v, dropout_p, causal, scale):
    assert not dropout_p and len(q) == len(k) and not (causal and q.shape[2] != k.shape[2])
    lse, inputs = torch.full(q.shape[:3], math.nan), (x.transpose(1, 2) for x in (q, k, v))
    return _forward(*inputs, lse, _top_left(q, causal), scale, 0, None, empty=None).transpose(1, 2), lse


def _heads_first_backward(dout, q, k, v, out, lse, causal, scale):
    dout, q, k, v, out = (x.transpose(1, 2) for x in (dout, q, k, v, out))
    grads = _backward(q, k, v, out, lse, dout, _top_left(q, causal), scale, 0, None, writes_keyless=False)
    return tuple(x.transpose(1, 2) for x in grads)


def _check_sdpa_flash(*tensors):
    _check_flash(*tensors)
    if not torch.version.hip:
        assert all(x.shape[-1] in (64, 128, 192) and x.transpose(1, 2).is_contiguous() for x in tensors)


def _lse_unit():
    """ROCm's kernels kept the LSE in base 2 until AOTriton 0.11, which came with ROCm 7."""
    return math.log(2) if torch.version.hip and torch.version.hip < "7" else 1


def _lse_length(queries):
    return queries if torch.version.hip else math.ceil(queries / 32) * 32


def _check_aligned(*tensors):
    for x in tensors:
        assert x.numel() and x.stride(-1) == 1 and x.data_ptr() % 16 == 0
        assert all(stride * x.itemsize % 16 == 0 for stride in x.stride()[:-1])


def _check_indices(*tensors):
    assert all(x is None or (x.dtype == torch.int32 and x.is_contiguous()) for x in tensors)


def _check_flash(q, *others):
    _check_aligned(q, *others)
    assert q.dtype in (torch.float16, torch.bfloat16) and q.shape[-1] % 8 == 0 and q.shape[-1] <= 256
    assert all(x.dtype == q.dtype and x.shape[-1] == q.shape[-1] for x in others)


def _check_efficient(q, k, v, bias, cu_q, dropout_p):
    _check_aligned(q, k, v)
    assert q.dtype in (torch.float16, torch.bfloat16, torch.float32) and q.dtype == k.dtype == v.dtype
    assert q.dim() == k.dim() == 4 and len(q) == len(k) and q.shape[2:] == k.shape[2:] and k.shape[:3] == v.shape[:3]
    assert cu_q is None or (len(q) == 1 and bias is None and not dropout_p)
    if bias is not None:
        _check_aligned(bias)
        assert bias.dtype == q.dtype and bias.shape == (len(q), q.shape[2], q.shape[1], k.shape[1])


def _flash_sequences(q, k, cu_q, cu_k, max_q, max_k, causal, left, right, seqused_k=None, table=None):
    _check_indices(cu_q, cu_k, seqused_k, None if table is None else table[0])
    assert (cu_q is None) == (cu_k is None) == (q.dim() == 4)
    max_k = k.shape[1] if cu_q is None else max_k
    left, right = (-1 if side >= max_k else side for side in (left, right))
    right = 0 if causal else right
    if right < 0:
        right = max_k if left >= 0 else None
    if cu_q is None:
        assert len(q) == len(k) and seqused_k is None and table is None
        return [Sequence((b,), (b,), (b,), left, right) for b in range(len(q))]
    assert cu_q.shape == cu_k.shape and cu_q.diff().max() <= max_q
    found = []
    for b, count in enumerate(cu_k.diff() if seqused_k is None else seqused_k):
        assert count <= max_k
        queries, keys = slice(cu_q[b], cu_q[b + 1]), torch.arange(count)
        if table is not None:
            assert k.shape[1] % 256 == 0 and len(table) == len(cu_q) - 1 and seqused_k is not None
        place = (cu_k[b] + keys,) if table is None else (table[b, keys // k.shape[1]], keys % k.shape[1])
        found.append(Sequence((queries,), place, (slice(None), queries), left, right))
    return found


def _efficient_sequences(q, k, bias, cu_q, cu_k, max_q, mask_type, seqlen_k=None):
    _check_indices(cu_q, cu_k, seqlen_k)
    assert mask_type in (0, 1, 2)
    assert not torch.version.hip or (mask_type < 2 and cu_q is None)
    if cu_q is None:
        places = [((b,), (b,)) for b in range(len(q))]
    else:
        assert cu_q.shape == cu_k.shape and cu_q.diff().max() <= max_q
        counts = cu_k.diff() if seqlen_k is None else seqlen_k
        places = [((0, slice(*cu_q[b : b + 2])), (0, cu_k[b] + torch.arange(n))) for b, n in enumerate(counts)]
    found = []
    for b, (queries, keys) in enumerate(places):
        assert mask_type != 2 or not 0 < len(k[keys]) < len(q[queries]), "the diagonal's offset is unsigned"
        rows, own_bias = (b, slice(None), slice(len(q[queries]))), None if bias is None else bias[b]
        found.append(Sequence(queries, keys, rows, -1, 0 if mask_type else None, mask_type != 1, own_bias))
    return found


def _scores(q, k, v, sequence, scale, dropout_p, generator):
    assert scale > 0, "masked scores are scaled too"
    group = q.shape[-2] // k.shape[-2]
    q = q[sequence.q].double().transpose(0, 1)
    k, v = (x[sequence.k].double().transpose(0, 1).repeat_interleave(group, 0) for x in (k, v))
    rows, columns = q.shape[1], k.shape[1]
    ahead = torch.arange(columns) - torch.arange(rows)[:, None] - (columns - rows) * sequence.aligned
    scores = q @ k.mT * scale + (0 if sequence.bias is None else sequence.bias)
    if sequence.left >= 0:
        scores = scores.masked_fill(ahead < -sequence.left, -math.inf)
        v[:, : max(columns - rows - sequence.left, 0) // 256 * 256] = 0  # tiles before the window are not loaded
    if sequence.right is not None:
        scores = scores.masked_fill(ahead > sequence.right, -math.inf)
    keep = (torch.rand(scores.shape, generator=generator) >= dropout_p) / (1 - dropout_p) if dropout_p else 1
    return q, k, v, scores, keep


def _generator(dropout_p, state):
    return torch.Generator().manual_seed(int(state[0] - 3 * state[1])) if dropout_p else None


def _forward(q, k, v, lse, sequences, scale, dropout_p, state, empty):
    out, generator = q.new_full((*q.shape[:-1], v.shape[-1]), math.nan), _generator(dropout_p, state)
    for sequence in sequences:
        *_, values, scores, keep = _scores(q, k, v, sequence, scale, dropout_p, generator)
        total = scores.logsumexp(-1)
        if empty is not None:
            total = total.masked_fill(total == -math.inf, empty)
        elif not scores.shape[-1]:
            continue
        out[sequence.q] = ((scores - total[..., None]).exp() * keep @ values).transpose(0, 1).to(q.dtype)
        lse[sequence.lse] = total.float()
    return out


def _backward(q, k, v, out, lse, dout, sequences, scale, dropout_p, state, writes_keyless):
    dq, dk, dv = (torch.full(x.shape, math.nan, dtype=x.dtype) for x in (q, k, v))
    generator = _generator(dropout_p, state)
    for sequence in sequences:
        queries, keys, values, scores, keep = _scores(q, k, v, sequence, scale, dropout_p, generator)
        if not (scores.shape[-1] or writes_keyless):
            continue
        rows, grad = (x[sequence.q].double().transpose(0, 1) for x in (out, dout))
        weights = (scores - lse[sequence.lse][..., None]).exp()
        dscores = weights * (grad @ values.mT * keep - (rows * grad).sum(-1, keepdim=True)) * scale
        dq[sequence.q] = (dscores @ keys).transpose(0, 1).to(q.dtype)
        for whole, part in (dk, dscores.mT @ queries), (dv, (weights * keep).mT @ grad):
            whole[sequence.k] = part.unflatten(0, (k.shape[-2], -1)).sum(1).transpose(0, 1).to(q.dtype)
    return dq, dk, dv
