"""The operators of fla_npu.ops.ascendc, from their manuals: dense batches in whole chunks of 64, and no states.

Tensors are (batch, head, token, ...), and g is already summed within each chunk.
"""

import functools
import inspect

import torch

from .machine import MACHINE, require

OPERATORS = {}
HALF = [torch.float16, torch.bfloat16]


def operator(fn):
    @functools.wraps(fn)
    def checked(*args, **kwargs):
        given = inspect.signature(fn).bind(*args, **kwargs).arguments
        MACHINE.calls.append((fn.__name__, given))
        require(given.get("chunk_size", 64) == 64, "only this chunk is simulated")
        for name, x in given.items():
            if torch.is_tensor(x):
                require(x.is_contiguous(), f"{name} is contiguous")
                require(x.dtype in ([torch.float32] if name in ("g", "beta") else HALF), f"the dtype of {name}")
                require(name not in ("q", "k", "w", "dw") or x.shape[-1] == 128, "K is 128")
                require(name not in ("v", "u", "du", "dv") or x.shape[-1] in (128, 256), "V is 128 or 256")
        return fn(*args, **kwargs)

    OPERATORS[fn.__name__] = checked
    return checked


def _cut(*tensors):
    """(batch, head, chunk, token, channel) in fp32. A gate gets one channel."""
    return [x.float().view(*x.shape[:2], x.shape[2] // 64, 64, -1) for x in tensors]


def _like(x, chunks):
    return chunks.reshape(x.shape).to(x.dtype).contiguous()


def _decay(g):
    return (g - g.mT).tril().exp().tril()


def _system(k, g, beta):
    return (beta * k @ k.mT * _decay(g)).tril(-1)


def _output(q, k, v, g, h):
    return g.exp() * q @ h + (q @ k.mT * _decay(g)) @ v


def _next_state(k, v, g, h):
    return g[..., -1:, :].exp() * h + (k * (g[..., -1:, :] - g).exp()).mT @ v


def _decay_transposed(dlog):
    """The gradient of g, from that of the logarithm of each pair's decay."""
    return dlog.sum(-1, keepdim=True) - dlog.mT.sum(-1, keepdim=True)


def _dot(x, y):
    return (x * y).sum(-1, keepdim=True)


@operator
def chunk_scaled_dot_kkt(k, g, beta, *, chunk_size=64):
    return _system(*_cut(k, g, beta)).flatten(2, 3).contiguous()


@operator
def solve_tri(x, *, layout="bsnd"):
    require(layout == "bsnd" and x.shape[1] % 64 == 0, "x is [B, T, H, C]")
    (system,) = _cut(x.transpose(1, 2).contiguous())
    return _like(x, torch.linalg.inv(torch.eye(64) + system).flatten(2, 3).transpose(1, 2))


@operator
def recompute_w_u_fwd(k, v, beta, A, chunk_size, *, g=None):
    keys, values, beta, inverse, g = _cut(k, v, beta, A, g)
    return _like(k, inverse @ (beta * g.exp() * keys)), _like(v, inverse @ (beta * values))


@operator
def chunk_gated_delta_rule_fwd_h(k, w, u, g=None, *, chunk_size=None):
    states, updates = [torch.zeros(*k.shape[:2], 128, u.shape[-1])], []
    for keys, w_c, u_c, g_c in zip(*(x.unbind(2) for x in _cut(k, w, u, g)), strict=True):
        updates.append(u_c - w_c @ states[-1])
        states.append(_next_state(keys, updates[-1], g_c, states[-1]))
    return torch.stack(states[:-1], 2).to(k.dtype), _like(u, torch.stack(updates, 2)), None


@operator
def chunk_fwd_o(q, k, v, h, scale, *, g=None, chunk_size=None):
    return _like(v, scale * _output(*_cut(q, k, v, g), h.float()))


@operator
def chunk_bwd_dv_local(q, k, d_o, g, scale, chunk_size):
    q, k, do, g = _cut(q, k, d_o, g)
    return _like(d_o, scale * (q @ k.mT * _decay(g)).mT @ do)


@operator
def chunk_gated_delta_rule_bwd_dhu(q, k, w, d_o, dv, scale, chunk_size, *, g=None):
    dstates, dupdates = [torch.zeros(*k.shape[:2], 128, dv.shape[-1])], []
    chunks = list(zip(*(x.unbind(2) for x in _cut(q, k, w, d_o, dv, g)), strict=True))
    for q_c, k_c, w_c, do, local, g_c in reversed(chunks):
        last = g_c[..., -1:, :]
        dupdates.insert(0, local + k_c * (last - g_c).exp() @ dstates[0])
        dstates.insert(0, last.exp() * dstates[0] + scale * (q_c * g_c.exp()).mT @ do - w_c.mT @ dupdates[0])
    return torch.stack(dstates[1:], 2).to(k.dtype), None, _like(dv, torch.stack(dupdates, 2))


@operator
def chunk_bwd_dqkwg(q, k, v, g, h, dox, dh, dv, chunk_size, *, scale=None):
    (q_c, k_c, v_c, g_c, do, du), h, dh = _cut(q, k, v, g, dox, dv), h.float(), dh.float()
    dscores, last = scale * do @ v_c.mT * _decay(g_c), g_c[..., -1:, :]
    dq_state, dk_state = scale * g_c.exp() * do @ h.mT, (last - g_c).exp() * v_c @ dh.mT
    dg = _dot(dq_state, q_c) - _dot(dk_state, k_c) + _decay_transposed((dscores * (q_c @ k_c.mT)).tril(-1))
    dg[..., -1:, :] += (dk_state * k_c).sum((-1, -2), True) + last.exp() * (h * dh).sum((-1, -2), True)
    dq, dk = dq_state + dscores @ k_c, dk_state + dscores.mT @ q_c
    return _like(q, dq), _like(k, dk), _like(k, -du @ h.mT), _like(g, dg)


@operator
def prepare_wy_repr_bwd_da(k, v, beta, A, dw, du, g, *, chunk_size):
    k, v, beta, inverse, dw, du, g = _cut(k, v, beta, A, dw, du, g)
    dinverse = (dw @ (beta * g.exp() * k).mT + du @ (beta * v).mT).tril(-1)
    return _like(A, (-inverse.mT @ dinverse @ inverse.mT).tril(-1) * _decay(g))


@operator
def prepare_wy_repr_bwd_full(k, v, beta, A, dA, dw, du, g, chunk_size):
    k_c, v_c, beta_c, inverse, dsystem, dw, du, g_c = _cut(k, v, beta, A, dA, dw, du, g)
    dkeys, dvalues = g_c.exp() * (inverse.mT @ dw), inverse.mT @ du
    dk = beta_c * (dkeys + dsystem @ k_c) + dsystem.mT @ (beta_c * k_c)
    dbeta = _dot(dkeys + dsystem @ k_c, k_c) + _dot(dvalues, v_c)
    dg = beta_c * _dot(dkeys, k_c) + _decay_transposed(beta_c * dsystem * (k_c @ k_c.mT))
    return _like(k, dk), _like(v, beta_c * dvalues), _like(beta, dbeta), _like(g, dg)
