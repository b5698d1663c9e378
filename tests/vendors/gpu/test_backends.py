"""Every backend that is present, on the real card. The tests that only a card can settle come first."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import flash_attn_compat as fa
from tests.support.attention import CASES, MASK_CASES, Case, prepare, random_case, run
from tests.support.attention.limits import within_limits
from tests.vendors.gpu import card

BACKENDS = card.backends()
each_backend = pytest.mark.parametrize("backend", BACKENDS)
HALVES = [torch.bfloat16, torch.float16]


def sample(values):
    """A rehearsal takes only the first."""
    return list(values)[: 1 if card.REHEARSAL else None]


def check(case, backend, dtype, training=True):
    may_decline = backend != "triton"
    run(within_limits(case, backend), backend, dtype, card.DEVICE, training, training, may_decline)


def full_cases():
    """Kernels change their schedule once the work outnumbers the processors."""
    batch = card.processors() // 4 + 2
    decode = Case("cache", tuple((1, 37 * b % 600) for b in range(batch)), heads=(64, 8), head_dim=128)
    ragged = Case("varlen", tuple((n, n) for n in (53 * b % 400 for b in range(batch))), heads=(8, 2), causal=True)
    long = Case(lengths=((1500, 1500),) * 2, heads=(8, 2), head_dim=128, causal=True)
    return {
        "pages-256-sinks": replace(decode, page_size=256, sinks=True),
        "pages-256": replace(decode, page_size=256),
        "pages-16": replace(decode, page_size=16),
        "pages-16-fp8": replace(decode, page_size=16, quantized="fp8", granularity="head"),
        "unpaged": decode,
        "one-long-sequence": Case("cache", ((1, 30000),), heads=(8, 1), head_dim=128, page_size=256),
        "ragged": ragged,
        "ragged-pages": replace(ragged, page_size=256),
        "long": long,
        "long-features": replace(long, window=(500, 0), softcap=20.0, alibi="head"),
        "long-sparse": replace(long, sparse="mask", block=(128, 128)),
        "long-bias": replace(long, attn_bias="hk", attn_mask="qk", pattern="documents"),
    }


@pytest.mark.skipif(card.DEVICE.type == "xpu", reason="it has no CUDA graphs")
@pytest.mark.parametrize("backend", ["routed", *{"triton"}.intersection(BACKENDS)])
@pytest.mark.parametrize(
    "name", sample(["decode-pages-16", "decode-pages-256", "decode-append", "causal", "varlen-everything"])
)
def test_graph_replay(name, backend):
    """A capture fails if anything is read on the host. The replay must follow new values and lengths."""
    call, kwargs = prepare(CASES[name], torch.bfloat16, card.DEVICE, lse=False)
    attend = partial(call.fn, **kwargs, backend=None if backend == "routed" else backend)
    if "triton" not in BACKENDS and fa.explain(attend).backend != "flash_attn":
        pytest.skip("without the triton backend, a call may be cut up on the host")
    out, replay = card.captured(attend)
    before = out.clone()
    kwargs["q"].neg_()
    if "cache_seqlens" in kwargs:
        kwargs["cache_seqlens"] //= 2
    replay()
    assert not torch.equal(out, before)
    torch.testing.assert_close(out, attend(), rtol=0, atol=0)


@pytest.mark.skipif(card.DEVICE.type != "cuda", reason="it needs CUDA's streams")
@each_backend
@pytest.mark.parametrize("name", ["varlen-causal", "decode-rotary"])
def test_compiled_on_a_side_stream(name, backend):
    call, kwargs = prepare(CASES[name], torch.bfloat16, card.DEVICE, lse=False)
    attend, stream = partial(call.fn, backend=backend), torch.cuda.Stream()
    if fa.explain(attend, **kwargs).backend is None:
        pytest.skip("declined")
    want = attend(**kwargs)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.testing.assert_close(torch.compile(attend, fullgraph=True)(**kwargs), want, rtol=0, atol=2e-2)


@each_backend
@pytest.mark.parametrize("name", sample(full_cases()))
def test_full_card(name, backend):
    check(full_cases()[name], backend, torch.bfloat16)


@each_backend
@pytest.mark.parametrize("name", sample(["ragged", "long", "long-sparse", "long-bias"]))
def test_determinism(name, backend):
    case = replace(full_cases()[name], deterministic=True)
    call, kwargs = prepare(case, torch.bfloat16, card.DEVICE, backward=True, lse=False)
    if fa.explain(call.fn, **kwargs, backend=backend).backend is None:
        pytest.skip("declined")

    def results():
        out = call.fn(**kwargs, backend=backend)
        return out, *torch.autograd.grad(
            out, [x for x in kwargs.values() if getattr(x, "requires_grad", 0)], out.detach()
        )

    first = results()
    for _ in sample(range(20)):
        assert all(map(torch.equal, first, results()))


# Some kernels serve a call only without its LSE and its gradients.
@each_backend
@pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("name", sample(CASES))
def test_conformance(name, training, backend):
    if backend in ("triton", "tilelang") and not training:
        pytest.skip("it runs the same kernel as in training")
    check(CASES[name], backend, HALVES[list(CASES).index(name) % 2], training)


@each_backend
@pytest.mark.parametrize("name", sample(list(MASK_CASES)[::3]))
def test_masks(name, backend):
    check(MASK_CASES[name], backend, torch.bfloat16)


@each_backend
@pytest.mark.parametrize("seed", sample(range(60)))
def test_random_calls(seed, backend):
    check(random_case(seed), backend, [*HALVES, torch.float32][seed % 3])
