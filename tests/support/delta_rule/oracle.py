"""The gated delta rule token by token, in float64. It shares no code with the package."""

from itertools import pairwise

import torch


def recurrence(q, k, v, g, beta, scale=None, initial_state=None, use_qk_l2norm_in_kernel=False, cu_seqlens=None):
    """Returns (out, final_state). Autograd gives the gradients."""
    batch, seqlen, heads, head_dim_v = v.shape
    if cu_seqlens is None:
        spans = [(row, 0, seqlen) for row in range(batch)]
    else:
        spans = [(0, start, stop) for start, stop in pairwise(cu_seqlens.tolist())]
    head_dim = q.shape[-1]
    scale = head_dim**-0.5 if scale is None else scale
    key_head = torch.arange(heads) // (heads // q.shape[2])
    q, k, v, g, beta = (
        [row.unbind() for row in x.double()] for x in (q[:, :, key_head], k[:, :, key_head], v, g, beta)
    )
    zero = torch.zeros(heads, head_dim_v, dtype=torch.float64)
    outs, finals = [zero] * (batch * seqlen), []
    for index, (row, start, stop) in enumerate(spans):
        state = zero[:, None].expand(-1, head_dim, -1) if initial_state is None else initial_state[index].double()
        for t in range(start, stop):
            query, key = q[row][t][..., None], k[row][t][..., None]
            if use_qk_l2norm_in_kernel:
                query, key = (x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
            state = state * g[row][t].exp()[:, None, None]
            state = state + key * (beta[row][t][:, None] * (v[row][t] - (key * state).sum(1)))[:, None]
            outs[row * seqlen + t] = scale * (query * state).sum(1)
        finals.append(state)
    out = torch.stack([zero, *outs])[1:].view(batch, seqlen, heads, head_dim_v)
    return out, torch.stack(finals) if finals else zero.new_zeros(0, heads, head_dim, head_dim_v)
