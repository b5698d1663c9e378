"""One sequence's attention, as the operators' formulas give it. Tensors are (head, token, channel)."""

import torch

from .machine import require


def per_query_head(x, heads):
    return x.float().repeat_interleave(heads // len(x), 0)


def band(mask, mode, pre, after, seqlen_q, seqlen_k):
    """What a compressed mask hides. The kernels cut each tile's mask out of it, so a wrong one gives wrong results."""
    require(mask.shape == (2048, 2048), "sparse modes 2, 3 and 4 take a mask of 2048 by 2048")
    ahead = torch.arange(seqlen_k) - torch.arange(seqlen_q)[:, None] - (0 if mode == 2 else seqlen_k - seqlen_q)

    def beyond(distance):
        return mask[1024].bool()[1024 + distance.clamp(-1024, 1023)]

    if mode != 4:
        return beyond(ahead)
    require(pre + after >= 0, "the band must not be empty")
    return beyond(ahead - after) | ~beyond(ahead + pre + 1)


def weights(scores, hidden):
    """Returns probabilities, maxima and sums. A row that is all hidden comes out as NaN."""
    scores = scores.masked_fill(hidden, -torch.inf)
    top = scores.amax(-1, keepdim=True)
    raw = (scores - top).exp()
    total = raw.sum(-1, keepdim=True)
    return raw / total, top, total


def transposed(q, k, v, out, dout, probabilities, scale, keep=1.0):
    """dq, dk and dv."""
    heads, groups = len(q), (len(k), -1)
    q, k, v, out, dout = (per_query_head(x, heads) for x in (q, k, v, out, dout))
    dscores = probabilities * (dout @ v.mT * keep - (dout * out).sum(-1, keepdim=True)) * scale
    dk, dv = dscores.mT @ q, (probabilities * keep).mT @ dout
    return dscores @ k, dk.unflatten(0, groups).sum(1), dv.unflatten(0, groups).sum(1)
