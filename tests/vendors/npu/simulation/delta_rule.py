"""npu_chunk_gated_delta_rule and npu_recurrent_gated_delta_rule. A state is (value channel, key channel)."""

import torch

from .machine import MACHINE, require, undefined


def chunk(a):
    dtypes = (torch.bfloat16, torch.float32) if MACHINE.chip == "950" else (torch.bfloat16,)
    _check(a, a.initial_state, dtypes, heads=64, size=128)
    lengths = _lengths(a)
    require(len(a.initial_state) == len(lengths), "there is one state for each sequence")
    out, final = undefined(*a.value.shape, dtype=torch.bfloat16), a.initial_state.clone()
    for b, tokens in enumerate(torch.arange(len(out)).split(lengths)):
        state = final[b].float()
        for piece in tokens.split(64):
            # The kernel takes each decay as a difference of running sums, in fp32.
            sums = a.g[piece].cumsum(0)
            for t, g in zip(piece, sums.diff(dim=0, prepend=torch.zeros_like(sums[:1])), strict=True):
                out[t], state = _step(a, t, g, state)
        final[b] = state
    return out, final


def recurrent(a):
    require(MACHINE.chip != "950", "the 950 has no recurrent operator")
    _check(a, a.state, (torch.bfloat16,), heads=256, size=512)
    # The kernel of flash-linear-attention-npu and vllm-ascend takes the first length for a count of tokens to skip.
    skipped, *lengths = a.actual_seq_lengths.tolist() if MACHINE.replaced_kernel else [0, *_lengths(a)]
    slots = a.ssm_state_indices
    require(max(lengths, default=0) <= 8, "a sequence has at most 8 tokens")
    require(slots.dtype == torch.int32 and slots.shape == (len(a.value),), "ssm_state_indices is int32 [T]")
    require(len(a.state) >= len(slots) and slots.min() >= 0, "there is a slot for each token")
    out = undefined(*a.value.shape, dtype=torch.bfloat16)
    for tokens in torch.arange(len(out)).split([skipped, *lengths])[1:]:
        state = a.state[slots[tokens[0]]].float()
        for t in tokens:
            out[t], state = _step(a, t, a.g[t], state)
            a.state[slots[t]] = state
    return out


def _check(a, state, state_dtypes, heads, size):
    q, k, v = a.query, a.key, a.value
    require(all(x.dtype == torch.bfloat16 for x in (q, k, v, a.beta)), "query, key, value and beta are bfloat16")
    require(a.g.dtype == torch.float32 and a.g.shape == a.beta.shape == v.shape[:2], "g is fp32, and both are [T, Nv]")
    require(q.shape == k.shape and q.dim() == v.dim() == 3 and len(q) == len(v) > 0, "tokens are [T, N, D]")
    require(v.shape[1] <= heads and v.shape[1] % k.shape[1] == 0, "the head counts")
    require(max(k.shape[2], v.shape[2]) <= size, "the head sizes")
    require(state.shape[1:] == (*v.shape[1:], k.shape[2]) and state.dtype in state_dtypes, "a state is [Nv, Dv, Dk]")
    require(state.is_contiguous() and a.scale is not None, "the state is contiguous, and there is a scale")
    require(a.actual_seq_lengths.dtype == torch.int32, "lengths are int32")


def _lengths(a):
    lengths = a.actual_seq_lengths
    require(lengths.min() > 0 and lengths.sum() == len(a.query), "lengths are per sequence")
    return lengths.tolist()


def _step(a, t, g, state):
    q, k = (x[t].float().repeat_interleave(len(state) // x.shape[1], 0)[..., None] for x in (a.query, a.key))
    state = state * g.exp()[:, None, None]
    state = state + a.beta[t][:, None, None] * (a.value[t][..., None] - state @ k) @ k.mT
    return (state @ q)[..., 0] * a.scale, state
