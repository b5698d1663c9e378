"""Calls of the gated delta rule, and their comparison with the oracle."""

import random
from dataclasses import dataclass
from itertools import accumulate

import pytest
import torch

from flash_attn_compat import explain
from flash_attn_compat.linear import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

from .oracle import recurrence

# The largest error, as a share of the largest expected value. In half precision it is twice the result's own rounding.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}
DECAYS = {
    "none": lambda u: 0 * u,
    "mild": lambda u: -0.2 * u,
    "strong": lambda u: -30 * u,
    "extreme": lambda u: -1e30 * (u + 0.1),
    "spikes": lambda u: (-0.05 * u).where(u < 0.95, -1e6),
    "resets": lambda u: (-0.05 * u).where(u < 0.95, -torch.inf),
}
INPUTS = ("q", "k", "v", "g", "beta", "initial_state")


@dataclass(frozen=True)
class Case:
    name: str
    batch: int = 2
    seqlen: int = 70
    lengths: tuple[int, ...] | None = None  # of packed sequences, in place of batch and seqlen
    padding: int = 0  # tokens of NaN after the packed sequences
    heads_k: int = 2
    heads: int = 2
    head_dim: int = 32
    head_dim_v: int = 32
    decay: str = "mild"
    max_beta: float = 1.0
    same_key: bool = False  # which makes the triangular system as dense as it gets
    scale: float | None = None
    initial_state: bool = False
    final_state: bool = True
    l2norm: bool = False
    recurrent: bool = False
    strided: bool = False
    seed: int = 0

    def __str__(self):
        return self.name

    @property
    def function(self):
        return fused_recurrent_gated_delta_rule if self.recurrent else chunk_gated_delta_rule


_QWEN = {"heads_k": 1, "head_dim": 128, "head_dim_v": 128, "l2norm": True}
CASES = [
    Case("plain", final_state=False),
    *(Case(f"seqlen_{n}", batch=1, seqlen=n, initial_state=True) for n in (0, 1, 2, 31, 64, 65, 129)),
    *(Case(f"decay_{decay}", batch=1, decay=decay, initial_state=True) for decay in DECAYS),
    Case("no_batch", batch=0),
    Case("grouped", heads=6, seqlen=37),
    Case("value_size", head_dim=16, head_dim_v=80, seqlen=37, initial_state=True),
    Case("odd_sizes", head_dim=21, head_dim_v=7, seqlen=37, initial_state=True, l2norm=True),
    Case("scale", scale=0.7, seqlen=20),
    Case("same_key", batch=1, same_key=True, decay="none"),
    Case("negative_eigenvalues", batch=1, max_beta=2.0, decay="none"),
    Case("strided", strided=True, heads=4, seqlen=37, initial_state=True),
    Case("varlen", lengths=(5, 70, 1, 33)),
    Case("varlen_empty", lengths=(0, 9, 0, 0, 40, 0), initial_state=True, l2norm=True),
    Case("varlen_padded", lengths=(11, 20), padding=6, l2norm=True),
    Case("varlen_all_padding", lengths=(0,), padding=3, initial_state=True),
    Case("qwen_train", batch=1, final_state=False, **_QWEN),
    Case("qwen_prefill", batch=1, initial_state=True, **_QWEN),
    Case("qwen_decode", batch=3, seqlen=1, recurrent=True, initial_state=True, **_QWEN),
    Case("decode_first_token", seqlen=1, recurrent=True),
    Case("decode_no_state_out", seqlen=1, recurrent=True, initial_state=True, final_state=False),
    Case("decode_odd", seqlen=1, recurrent=True, initial_state=True, head_dim=21, head_dim_v=75, strided=True),
    Case("decode_varlen", lengths=(1, 4, 0, 2), recurrent=True, initial_state=True, heads=4),
    Case("recurrent_long", batch=1, recurrent=True, initial_state=True),
]


def random_case(seed):
    rng = random.Random(seed)

    def length():
        return rng.choice([rng.randint(0, 4), rng.randint(5, 80)])

    heads_k = rng.randint(1, 3)
    packed = {"lengths": tuple(length() for _ in range(rng.randint(1, 4))), "padding": rng.choice([0, 3])}
    return Case(
        f"random_{seed}",
        **rng.choice([packed, {"batch": rng.randint(1, 2), "seqlen": length()}]),
        heads_k=heads_k,
        heads=heads_k * rng.randint(1, 3),
        head_dim=rng.choice([3, 16, 24, 45, 64]),
        head_dim_v=rng.choice([3, 16, 24, 45, 64, 100]),
        decay=rng.choice(list(DECAYS)),
        scale=rng.choice([None, 1.0]),
        **{flag: rng.random() < 0.5 for flag in ("initial_state", "final_state", "l2norm", "recurrent", "strided")},
        seed=seed,
    )


def prepare(case, dtype=torch.float32):
    """Keyword arguments on the CPU, for the oracle and for both functions. g and the state are at least float32."""
    generator = torch.Generator().manual_seed(case.seed)
    wide = torch.promote_types(dtype, torch.float32)
    tokens = (case.batch, case.seqlen) if case.lengths is None else (1, sum(case.lengths) + case.padding)
    q, k = torch.randn(2, *tokens, case.heads_k, case.head_dim, generator=generator)
    if case.same_key:
        k = k[:, :1].expand_as(k).clone()
    if not case.l2norm:
        q, k = (torch.nn.functional.normalize(x, dim=-1) for x in (q, k))
    g, beta = torch.rand(2, *tokens, case.heads, generator=generator)
    v = torch.randn(*tokens, case.heads, case.head_dim_v, generator=generator)
    tensors = {"q": q.to(dtype), "k": k.to(dtype), "v": v.to(dtype)}
    tensors |= {"g": DECAYS[case.decay](g).to(wide), "beta": (case.max_beta * beta).to(dtype)}
    for x in tensors.values():
        x[:, tokens[1] - case.padding :] = torch.nan
    if case.initial_state:
        sequences = case.batch if case.lengths is None else len(case.lengths)
        shape = sequences, case.heads, case.head_dim, case.head_dim_v
        tensors["initial_state"] = torch.randn(shape, generator=generator).to(wide)
    if case.strided:
        tensors = {name: x.transpose(1, -1).contiguous().transpose(1, -1) for name, x in tensors.items()}
    if case.lengths is not None:
        offsets = [0, *accumulate(case.lengths)]
        tensors["cu_seqlens"] = torch.tensor(offsets, dtype=torch.int32 if case.seed % 2 else torch.int64)
    return {**tensors, "scale": case.scale, "use_qk_l2norm_in_kernel": case.l2norm}


def assert_close(name, actual, expected, tolerance):
    assert actual.shape == expected.shape, name
    if expected.numel():
        error, size = (actual.detach().cpu().double() - expected).abs().max(), expected.abs().max()
        assert error <= tolerance * size + 1e-30, f"{name} is off by {error:.3g}, with values up to {size:.3g}"


def run(case, backend, dtype=torch.float32, device="cpu", grad=False, tolerance=None):
    """Compare outputs, final states and, with `grad`, all gradients. Skips what the backend declines."""
    tolerance = tolerance or TOLERANCE[dtype]
    exact = prepare(case, dtype)
    ours = {name: x.to(device, copy=True) if torch.is_tensor(x) else x for name, x in exact.items()}
    names = [name for name in INPUTS if name in exact]
    for name in names:
        exact[name] = exact[name].double().requires_grad_(grad)
        ours[name].requires_grad_(grad)
    options = {"output_final_state": case.final_state, "backend": backend}
    if (route := explain(case.function, **ours, **options)).backend is None:
        pytest.skip("; ".join(route.declined[backend]))

    results, expected = case.function(**ours, **options), recurrence(**exact)
    for name in names:
        torch.testing.assert_close(ours[name].cpu().double(), exact[name], rtol=0, atol=0, equal_nan=True)
    assert (results[1] is not None) == case.final_state
    kept = 1 + case.final_state
    dtypes = dtype, torch.promote_types(dtype, torch.float32)
    for name, actual, wanted, result_dtype in zip(("out", "state")[:kept], results, expected, dtypes, strict=False):
        assert actual.dtype == result_dtype and actual.is_contiguous(), name
        assert_close(name, actual, wanted, tolerance)
    if not grad:
        return

    generator = torch.Generator().manual_seed(case.seed + 1)
    douts = [torch.randn(x.shape, generator=generator).to(x.dtype) for x in results[:kept]]
    grads = torch.autograd.grad(results[:kept], [ours[name] for name in names], [d.to(device) for d in douts])
    loss = sum((x * d).sum() for x, d in zip(expected, douts, strict=False))
    if loss.requires_grad:
        loss.backward()
    for name, actual in zip(names, grads, strict=True):
        wanted = torch.zeros_like(exact[name]) if exact[name].grad is None else exact[name].grad
        assert_close(f"d{name}", actual, wanted, tolerance)
