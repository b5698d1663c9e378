"""Random calls with an argument spoilt. Each must be refused with a clear error, or agree with vanilla."""

import inspect
import math
import random
from dataclasses import replace

import torch

from flash_attn_compat import fa3
from tests.support import attention as conformance
from tests.support import delta_rule as linear

INTEGERS = [-(2**31), -2, -1, 0, 1, 2, 7, 64, 300, 2**30 - 1, 2**30, 2**31 - 1]
WIDE_INTEGERS = [*INTEGERS, -(2**63), 2**31, 2**32 + 1, 2**63 - 1]
FLOATS = [math.nan, math.inf, -math.inf, -1.0, 0.0, 1e-300, 1e-40, 1 - 1e-12, 1.0, 1e38, 1e300]
DTYPES = [
    torch.bool, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64,
    torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.float64,
]  # fmt: skip
REFUSALS = (ValueError, TypeError, NotImplementedError)


def attention_call(seed, dtype):
    """Where it can, it takes FlashAttention-3's signature, for the options that the conformance suite lacks."""
    rng = random.Random(seed)
    case = replace((conformance.random_case if seed % 4 < 2 else conformance.random_masked_case)(seed), dropout=0.0)
    if seed % 2:
        case = replace(case, alibi="", quantized="", sparse="", page_size=case.page_size * (case.layout == "cache"))
    call, kwargs = conformance.prepare(case, dtype, lse=False)
    if seed % 2 == 0:
        return call.fn, kwargs | (
            {} if case.layout == "cache" or case.fa3 else {"dropout_p": rng.choice([0.0, 0.0, 0.3])}
        )

    q, batch = kwargs["q"], len(case.lengths)
    kwargs["attention_chunk"] = rng.choice([0, 1, 20, 100])
    if rng.random() < 0.3:
        kwargs["qv"] = torch.randn(*q.shape[:-1], case.head_dim_v or case.head_dim).to(dtype)
    elif rng.random() < 0.5:
        kwargs |= {f"{name}_descale": torch.rand(batch, case.heads[1]) + 0.5 for name in "qkv"}
    if case.layout == "varlen":
        for side, lengths in zip("qk", zip(*case.lengths, strict=True), strict=True):
            kwargs[f"seqused_{side}"] = torch.tensor([rng.randint(0, n) for n in lengths], dtype=torch.int32)
    if case.page_size:
        kwargs["page_table"] = kwargs.pop("block_table")
    if "num_splits" in inspect.signature(fn := getattr(fa3, call.fn.__name__)).parameters:
        kwargs["num_splits"] = rng.choice([0, 1, 3])
    return fn, kwargs


def delta_rule_call(seed, dtype):
    case = linear.random_case(seed)
    return case.function, linear.prepare(case, dtype) | {"output_final_state": case.final_state}


def check(make_call, seed, dtype):
    """Returns whether the call was served. One call in four is left as it was made."""
    fn, kwargs = make_call(seed, dtype)
    rng = random.Random(f"spoil {seed}")
    # A spoilt index may point at padding, so that must be finite.
    kwargs = {name: x.float().nan_to_num(0, 0, -50).to(x.dtype) if _has_nan(x) else x for name, x in kwargs.items()}
    name, comparable = None, True
    if rng.random() < 0.75:
        name = rng.choice([name for name, value in kwargs.items() if not isinstance(value, bool)])
        kwargs[name], comparable = _spoil(kwargs[name], rng)
    got, expected = (_results(fn, kwargs, backend) for backend in ("cpu", "vanilla"))
    if isinstance(got, Exception):
        assert name is not None, got
        assert isinstance(expected, Exception) or isinstance(got, NotImplementedError), f"only cpu refuses: {got}"
        return False
    assert not isinstance(expected, Exception), f"only vanilla refuses: {expected}"
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if comparable:
            # Both sides round, so this is twice the conformance suite's tolerance for gradients.
            tolerance = 2 * conformance.runner.GRADIENT_FACTOR * conformance.runner.TOLERANCE[dtype]
            conformance.runner.assert_close(f"a result with {name} spoilt", ours, theirs.double(), tolerance)
    return True


def _has_nan(x):
    return torch.is_tensor(x) and x.float().isnan().any()


def _results(fn, kwargs, backend):
    """The outputs and gradients, or the refusal."""
    kwargs = {name: x.clone() if name.endswith("_cache") and x is not None else x for name, x in kwargs.items()}
    inference = {"k_cache", "block_table", "k_scale", "qv", "q_descale", "g"} & kwargs.keys()
    leaves = [] if inference else [x for x in "qkv" if kwargs[x] is not None and kwargs[x].is_floating_point()]
    kwargs |= {name: kwargs[name].detach().requires_grad_() for name in leaves}
    torch.manual_seed(0)
    try:
        result = fn(**kwargs, backend=backend)
        results = [x for x in result if x is not None] if isinstance(result, tuple) else [result]
        if leaves:
            results += torch.autograd.grad(result, [kwargs[name] for name in leaves], torch.randn_like(result))
    except REFUSALS as refusal:
        return refusal
    return [x.detach() for x in results]


def _spoil(value, rng):
    """The new value, and whether the answer is still well conditioned."""
    if torch.is_tensor(value):
        return _spoil_tensor(value, rng)
    if isinstance(value, int):
        return rng.choice(WIDE_INTEGERS), True
    if isinstance(value, tuple):
        return tuple(rng.choice([side, *WIDE_INTEGERS]) for side in value), True
    return rng.choice(FLOATS), False


def _spoil_tensor(x, rng):
    how = rng.choice(["value"] * 4 + ["shape", "repeat", "dtype", "none"])
    if how == "none":
        return None, False
    if how == "dtype" or not x.numel() or not x.dim():
        return x.float().to(rng.choice(DTYPES)), False
    axis = rng.randrange(x.dim())
    first = x.narrow(axis, 0, 1)
    if how == "repeat":
        return first.expand(x.shape), not x.is_floating_point()
    if how == "shape":
        shorter = x.narrow(axis, 1, x.shape[axis] - 1)
        return rng.choice([first, shorter, first.squeeze(axis), x[None], torch.cat([x, first], axis)]), False
    place = tuple(rng.randrange(n) for n in x.shape)
    if x.is_floating_point() or x.itemsize == 1:
        wide = x.double().clone()
        wide[place] = rng.choice(FLOATS)
        return wide.to(x.dtype), False
    x = x.clone()
    x[place] = rng.choice([int(x[place]) // 2, int(x[place]) ^ 1, rng.choice(INTEGERS)])
    return x, True
