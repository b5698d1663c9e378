"""attn_mask, attn_bias, key_ranges and tree_mask, and what the keys that a query does not see may hold."""

import math
from dataclasses import replace

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat._backends import cpu
from tests.support.attention import CASES, MASK_CASES, prepare, random_masked_case, run, tile_edge_cases

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def in_turn(items):
    """Each with the best instruction set and with one of the others. The dtypes take turns too."""
    best, *others = cpu.instruction_sets()
    for number, item in enumerate(items):
        yield item, best, DTYPES[number % 2]
        if others:
            yield item, others[number // 3 % len(others)], DTYPES[(number + 1) % 3]


@pytest.mark.parametrize("name", MASK_CASES)
def test_vanilla(name):
    run(MASK_CASES[name], "vanilla", torch.float64, may_decline=False)


@pytest.mark.parametrize("seed", range(30))
def test_vanilla_on_random_calls(seed):
    run(random_masked_case(seed), "vanilla", DTYPES[seed % 3], may_decline=False)


@pytest.mark.parametrize(
    ("name", "instruction_set", "dtype"), list(in_turn(MASK_CASES)), indirect=["instruction_set"], ids=str
)
def test_cpu(name, instruction_set, dtype):
    run(MASK_CASES[name], "cpu", dtype, may_decline=False)


@pytest.mark.parametrize(
    ("seed", "instruction_set", "dtype"), list(in_turn(range(80))), indirect=["instruction_set"], ids=str
)
def test_cpu_on_random_calls(seed, instruction_set, dtype):
    run(random_masked_case(seed), "cpu", dtype, may_decline=False)


def test_cpu_at_the_edges_of_tiles(instruction_set):
    for number, case in enumerate(tile_edge_cases()):
        run(case, "cpu", DTYPES[(number + len(instruction_set)) % 3], may_decline=False)


SPOILT = {
    **{
        name: CASES[name]
        for name in (
            "causal", "window-two-sided", "varlen-everything", "chunk", "softcap", "large-scores", "qv", "mask-plain",
            "indices-odd-blocks", "prefill-fp8", "strides-channel",
        )
    },
    **{
        name: MASK_CASES[name]
        for name in (
            "attn-mask-bhqk", "attn-mask-padding", "attn-mask-decode", "attn-mask-decode-int8", "attn-mask-tokens",
            "attn-bias-empty-rows", "attn-bias-documents", "attn-bias-decode-padding", "key-ranges", "tree-decode",
        )
    },
    "speculative": replace(CASES["speculative"], append=0, lengths=((3, 20), (3, 3))),
}  # fmt: skip


@pytest.mark.parametrize("backend", ["cpu", "vanilla"])
@pytest.mark.parametrize("name", SPOILT)
def test_a_key_that_is_not_finite_reaches_only_the_queries_that_see_it(name, backend):
    case = SPOILT[name]
    for dtype, poison, side in (
        (torch.float32, math.nan, "k"),
        (torch.bfloat16, math.inf, "v"),
        (torch.float16, math.nan, "kv"),
    ):
        call, kwargs = prepare(case, dtype, backward=case.differentiable, lse=False)
        want = results(call, kwargs, backend)
        sees = torch.zeros(kwargs["q"].shape[:-1], dtype=torch.bool)
        for q_place, k_place, mask in zip(call.q_places, call.k_places, call.masks, strict=True):
            mask = mask.expand(case.heads[0], -1, -1)
            # The two keys that the fewest rows see, of those that some do, and all that none does.
            viewers = mask.sum((0, 1))
            keys = (viewers == 0).index_fill(0, viewers.where(viewers > 0, mask.numel()).argsort()[:2], True)
            sees[q_place] = mask[..., keys].any(-1).T
            for x in side:
                stored = kwargs.get(f"{x}_scale", kwargs.get(x, kwargs.get(f"{x}_cache"))).detach()
                stored[(*(i[keys] if torch.is_tensor(i) and i.dim() else i for i in k_place), ..., -1)] = poison
        got = results(call, kwargs, backend)
        assert not got[0][sees].isfinite().all(-1).any()
        for ours, clean in zip(got, want, strict=True):
            tolerance = 8 * torch.finfo(dtype).eps * float(clean.abs().max()) * case.magnitude
            torch.testing.assert_close(ours[~sees], clean[~sees], rtol=0, atol=tolerance)


def results(call, kwargs, backend):
    """The output, and the gradient of q if it has one."""
    out = call.fn(**kwargs, backend=backend)
    return [out.detach(), *(torch.autograd.grad(out.sum(), kwargs["q"]) if out.requires_grad else ())]


@pytest.mark.parametrize("backend", ["cpu", "vanilla"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("form", ["attn_mask", "attn_bias"])
def test_hidden_keys_that_hold_nan_leave_every_gradient_finite(form, dtype, backend):
    q, k, v = torch.randn(3, 2, 300, 2, 32).to(dtype)
    seen = torch.rand(2, 1, 1, 300) < 0.7
    mask = seen if form == "attn_mask" else torch.randn(2, 2, 1, 300).where(seen, -math.inf)
    found = []
    for filler in 0, math.nan:
        leaves = [x.clone().requires_grad_() for x in (q, *(x.where(seen.view(2, 300, 1, 1), filler) for x in (k, v)))]
        leaves += [mask.requires_grad_()] if form == "attn_bias" else []
        out = fa.flash_attn_func(*leaves[:3], **{form: mask}, backend=backend)
        found.append([out.detach(), *torch.autograd.grad(out.sum(), leaves)])
    for ours, clean in zip(*found, strict=True):
        torch.testing.assert_close(ours, clean, rtol=0, atol=8 * torch.finfo(dtype).eps * float(clean.abs().max()))


@pytest.mark.parametrize("backend", ["cpu", "vanilla"])
@pytest.mark.parametrize(("queries", "heads"), [(1, 1), (70, 1), (70, 2)])
def test_the_least_float_as_a_bias_means_what_it_does_in_pytorch(queries, heads, backend):
    """A row with nothing else is a plain average."""
    leaves = [torch.randn(3, length, 2, 32, requires_grad=True) for length in (queries, 300, 300)]
    bias = torch.zeros(3, heads, 1, 300)
    bias[0, ..., :280] = bias[1, 0] = bias[1, ..., 200:] = bias[2, ..., 9:] = torch.finfo(torch.float32).min
    bias[2, 0, :, :9] = -math.inf
    q, k, v = (x.transpose(1, 2) for x in leaves)
    want = ((q @ k.mT * 32**-0.5 + bias).softmax(-1) @ v).transpose(1, 2)
    got = fa.flash_attn_func(*leaves, attn_bias=bias, backend=backend)
    torch.testing.assert_close(*([out, *torch.autograd.grad(out.sum(), leaves)] for out in (got, want)))
