"""Runs a case on a backend and compares it with the oracle."""

import math

import pytest
import torch

import flash_attn_compat as fa

from . import oracle
from .inputs import build, restride

# The error allowed, as a share of the largest expected value. For the 16-bit types it is two roundings.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}
GRADIENT_FACTOR = 2
LEAVES = ("q", "k", "v", "s_aux", "attn_bias")
PADDING = math.nan  # of the output's gradient


def prepare(case, dtype, device="cpu", backward=False, lse=True):
    """The call, and the keyword arguments that make it on the device."""
    call = build(case, dtype)
    kwargs = {name: restride(x.to(device), case.strides) for name, x in call.tensors.items()}
    kwargs |= {name: x.to(device) if torch.is_tensor(x) else x for name, x in call.options.items()}
    if backward:
        kwargs |= {name: kwargs[name].detach().requires_grad_() for name in LEAVES if name in kwargs}
    if lse or case.dropout:
        kwargs["return_softmax_lse" if case.layout == "cache" else "return_attn_probs"] = True
    return call, kwargs


def run(case, backend, dtype, device="cpu", backward=True, lse=True, may_decline=True):
    """Check the output, and as far as asked the LSE and the gradients. Skips if the backend declines, and may."""
    backward = backward and case.differentiable
    call, kwargs = prepare(case, dtype, device, backward, lse)
    route = fa.explain(call.fn, **kwargs, backend=backend)
    if route.backend is None and may_decline:
        pytest.skip("; ".join(route.declined[backend]))
    result = call.fn(**kwargs, backend=backend)
    out, got_lse, dropout_mask = (*result, None)[:3] if isinstance(result, tuple) else (result, None, None)
    leaves = {"q": call.queries, "k": call.keys, "v": call.values} | {
        name: call.options.get(name) for name in LEAVES[3:]
    }
    leaves = {name: x.detach().double().requires_grad_(backward) for name, x in leaves.items() if x is not None}
    want, want_lse, real_rows = _expected(case, call, leaves, dropout_mask)

    # A score in fp32 is only as exact as its size allows.
    score_error = 2e-6 * case.magnitude * (dtype != torch.float64)
    tolerance = max(TOLERANCE[dtype], score_error)
    assert out.dtype == dtype and out.is_contiguous()
    longest = max((keys for _, keys in case.lengths), default=0)
    assert_close("out", out, want, tolerance, least=(longest + 1) ** -0.5)  # an average of many values is small
    if got_lse is not None:
        assert got_lse.dtype == (torch.float64 if case.fa3 and dtype == torch.float64 else torch.float32)
        got_lse, empty = got_lse.detach().cpu(), want_lse == -math.inf
        mark = -math.inf if case.fa3 else math.inf
        assert torch.equal(got_lse == mark, empty), f"the LSE must be {mark} exactly where a row sees no key"
        lse_tolerance = 1e-5 if dtype.itemsize > 2 else 1e-3
        assert_close("lse", got_lse.masked_fill(empty, 0), want_lse.masked_fill(empty, 0), lse_tolerance)
    if case.append:
        for name, expected in ("k_cache", call.keys), ("v_cache", call.values):
            rounding = 4 * torch.finfo(dtype).eps if case.rotary and name == "k_cache" else 0
            torch.testing.assert_close(kwargs[name].cpu().double(), expected, rtol=0, atol=rounding, equal_nan=True)
    if backward:
        dout = torch.randn(want.shape).to(dtype)
        grads = torch.autograd.grad(out, [kwargs[name] for name in leaves], dout.where(real_rows, PADDING).to(device))
        if want.requires_grad:
            want.backward(dout.double())
        for (name, leaf), grad in zip(leaves.items(), grads, strict=True):
            expected = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
            # Rounding the saved output leaves an error in proportion to the terms, even where they cancel.
            terms = {"k": case.magnitude, "s_aux": math.sqrt(want[..., 0, :].numel()) / 8}.get(name, 1)
            if name == "attn_bias" and leaf.numel() and want.numel():  # an entry adds up the errors of all its rows
                rows = max(1, want[..., 0].numel() / leaf[..., :1].numel())
                terms = math.sqrt(rows) * (want * dout).norm(dim=-1).max().item() / 4
            floor = TOLERANCE[kwargs[name].dtype]  # the sinks and the bias have dtypes of their own
            assert_close(f"d{name}", grad, expected, max(GRADIENT_FACTOR * tolerance, floor), max(terms, 1))


def assert_close(name, got, want, tolerance, least=1.0):
    assert got.shape == want.shape, name
    if want.numel():
        error = (got.detach().cpu().double() - want.detach()).abs().max().item()
        allowed = tolerance * max(want.abs().max().item(), least)
        assert error <= allowed, f"{name} is off by {error:.3g}; {allowed:.3g} is allowed"


def _expected(case, call, leaves, dropout_mask):
    q = leaves["q"]
    out = torch.zeros(*q.shape[:-1], call.values.shape[-1], dtype=torch.float64)
    lse = torch.full(q.shape[:-1], -math.inf, dtype=torch.float64)
    real_rows = torch.zeros(*q.shape[:-1], 1, dtype=torch.bool)
    slopes = call.options.get("alibi_slopes")
    for b, (q_place, k_place) in enumerate(zip(call.q_places, call.k_places, strict=True)):
        keep = None
        if case.dropout:
            seqlen_q, seqlen_k = case.lengths[b]
            keep = (~dropout_mask[b, :, :seqlen_q, :seqlen_k].cpu().signbit()).double() / (1 - case.dropout)
        queries, keys, values = q[q_place], leaves["k"][k_place], leaves["v"][k_place]
        if case.descales:
            k_descale, v_descale = (call.options[f"{name}_descale"][b, :, None] for name in "kv")
            keys, values = keys * k_descale, values * v_descale
        if case.qv:  # more channels of the query, which meet the values as more channels of the keys
            queries, keys = torch.cat([queries, call.options["qv"][q_place]], -1), torch.cat([keys, values], -1)
        out[q_place], row_lse = oracle.attention(
            queries, keys, values, call.masks[b], case.scale, case.softcap,
            slopes[b] if case.alibi == "batch" else slopes, leaves.get("s_aux"), keep,
            oracle.of_sequence(leaves["attn_bias"], b, *case.lengths[b]) if case.attn_bias else None,
        )  # fmt: skip
        lse[q_place], real_rows[q_place] = row_lse.detach().T, True
    return out, lse.transpose(-1, -2), real_rows
