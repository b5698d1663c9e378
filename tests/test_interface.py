"""The public functions: their packed forms, the spellings they accept, and pinning a backend."""

import threading

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import flash_attn_compat as fa
from flash_attn_compat._core.dispatch import op

OFFSETS = torch.tensor([0, 9, 24], dtype=torch.int32)


@pytest.fixture
def qkv():
    torch.manual_seed(0)
    return torch.randn(2, 12, 3, 4, 16, requires_grad=True)


def test_packed_forms_agree_with_the_plain_ones(qkv):
    options = {"causal": True, "window_size": (5, 0), "softcap": 2.0, "s_aux": torch.ones(4), "softmax_scale": 0.5}
    flat = qkv.flatten(0, 1)
    dense = fa.flash_attn_func(*qkv.unbind(2), **options)
    varlen = fa.flash_attn_varlen_func(*flat.unbind(1), OFFSETS, OFFSETS, 15, 15, **options)
    for got, want in [
        (fa.flash_attn_qkvpacked_func(qkv, **options), dense),
        (fa.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], **options), dense),
        (fa.flash_attn_varlen_qkvpacked_func(flat, OFFSETS, 15, **options), varlen),
        (fa.flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], OFFSETS, OFFSETS, 15, 15, **options), varlen),
    ]:
        assert torch.equal(got, want)
        assert torch.equal(*(torch.autograd.grad(x.square().sum(), qkv, retain_graph=True)[0] for x in (got, want)))


@pytest.mark.parametrize(
    "spelling",
    [
        {"window_size": [3, -1]},
        {"window_size": torch.tensor([3, -1])},
        {"window_size": np.array([3, -1])},
        {"window_size": (torch.tensor(3), None)},
        {"window_size": (3.0, -5)},
        {"window_size": (np.int64(3), 2**63)},
        {"cu_seqlens_q": OFFSETS.long(), "cu_seqlens_k": OFFSETS.repeat_interleave(2)[::2]},
        {"max_seqlen_q": torch.tensor(15), "max_seqlen_k": np.int32(15)},
        {"max_seqlen_q": 10**6, "max_seqlen_k": 2**70},
        {"softmax_scale": torch.tensor(0.25), "softcap": None, "dropout_p": 0, "causal": 0},
        {"alibi_slopes": torch.zeros(1, 4, dtype=torch.bfloat16), "s_aux": torch.full((4,), -torch.inf).double()},
        {"block_mask": torch.ones(1, 1, 2, 2, dtype=torch.uint8), "block_size": [8, 8], "max_seqlen_k": 99},
        {"backend": " Vanilla"},
    ],
    ids=str,
)
def test_spellings_give_the_same_result(qkv, spelling):
    q, k, v = qkv.detach().flatten(0, 1).unbind(1)
    clean = {"cu_seqlens_q": OFFSETS, "cu_seqlens_k": OFFSETS, "max_seqlen_q": 15, "max_seqlen_k": 15}
    clean["window_size"] = (3, -1)
    want = fa.flash_attn_varlen_func(q, k, v, **clean)
    torch.testing.assert_close(fa.flash_attn_varlen_func(q, k, v, **clean | spelling), want)


def test_expanded_keys_are_read_in_place(qkv):
    q, k, v = qkv.unbind(2)
    k, v = k[:1, :, :1].expand_as(k), v[..., :1].expand_as(v)
    torch.testing.assert_close(fa.flash_attn_func(q, k, v), fa.flash_attn_func(q, k.contiguous(), v.contiguous()))


def test_attention_probabilities(qkv):
    q, k, v = qkv.unbind(2)
    _, lse, empty = fa.flash_attn_func(q, k, v, return_attn_probs=True)
    assert lse.shape == (2, 4, 12) and empty.numel() == 0
    _, _, mask = fa.flash_attn_func(q, k, v, 0.5, return_attn_probs=True)
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / 4
    assert mask.shape == (2, 4, 128, 128)
    torch.testing.assert_close(mask[..., :12, :12].abs(), (scores - scores.amax(-1, keepdim=True)).exp())


def test_explain_gives_a_reason_for_every_other_backend(qkv):
    route = fa.explain(fa.flash_attn_qkvpacked_func, qkv)
    assert route.backend == "cpu"
    assert set(route.declined) == {"flash_attn", "tilelang", "npu", "torch", "triton", "vanilla"}
    assert "npu: it runs on npu, and the tensors are on cpu" in str(route)
    route = fa.explain(fa.flash_attn_qkvpacked_func, qkv.double())
    assert route.backend == "vanilla" and "cpu: torch.float64 is not supported" in str(route)


def test_explain_does_not_run_the_call():
    cache, new = torch.zeros(1, 4, 1, 8), torch.ones(1, 1, 1, 8)
    assert fa.explain(fa.flash_attn_with_kvcache, new, cache, cache, new, new, cache_seqlens=0).backend == "cpu"
    assert not cache.any()
    with pytest.raises(ValueError, match="made no flash_attn_compat call"):
        fa.explain(len, cache)


def test_the_nearest_pin_wins(qkv, monkeypatch):
    def routed(**options):
        return fa.explain(fa.flash_attn_qkvpacked_func, qkv, **options).backend

    monkeypatch.setenv("FLASH_ATTN_COMPAT_BACKEND", "vanilla")
    assert routed() == "vanilla"
    with fa.use_backend("torch"):
        assert (routed(), routed(backend="cpu")) == ("torch", "cpu")
        elsewhere = []
        thread = threading.Thread(target=lambda: elsewhere.append(routed()))
        thread.start()
        thread.join()
        assert elsewhere == ["vanilla"]
    assert routed() == "vanilla"
    monkeypatch.setenv("FLASH_ATTN_COMPAT_BACKEND", "cuda")
    with pytest.raises(ValueError, match="FLASH_ATTN_COMPAT_BACKEND is 'cuda'; it must be one of flash_attn, "):
        routed()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_dropout_on_the_backend_that_drew_it(qkv, reentrant, monkeypatch):
    def record(_, plan, request):
        served.append(plan.backend.name)
        return plan.kernel.forward(request)

    def forward(pin):
        with fa.use_backend(pin):
            return checkpoint(fa.flash_attn_qkvpacked_func, qkv, 0.5, use_reentrant=reentrant).sum()

    served = []
    monkeypatch.setattr(op, "interceptors", [record])
    monkeypatch.setattr(torch.cpu, "get_rng_state", lambda _: torch.get_rng_state(), raising=False)  # as a GPU has
    for pins in ["vanilla", None], [None, "vanilla"]:
        torch.manual_seed(0)
        served.clear()
        for loss in list(map(forward, pins)):
            loss.backward()
        assert served == [pin or "cpu" for pin in pins] * 2


def test_a_pinned_backend_that_declines_raises(qkv):
    with fa.use_backend("cpu"), pytest.raises(NotImplementedError, match=r"cpu: torch\.float64 is not supported"):
        fa.flash_attn_qkvpacked_func(qkv.double())


@pytest.mark.parametrize("backend", ["cpu", "vanilla"])
@pytest.mark.parametrize("dropout_p", [0.05, 0.5, 0.9])
def test_dropout_keeps_its_share_of_weights_independently(backend, dropout_p):
    q, v = torch.zeros(4, 256, 4, 8), torch.eye(256)[None, :, None].expand(4, -1, 4, -1)
    weights = fa.flash_attn_func(q, q, v, dropout_p, backend=backend)  # (sequence, query, head, key)
    kept = (weights > 0).double()
    torch.testing.assert_close(weights, kept.float() / (256 * (1 - dropout_p)))
    assert kept.mean() == pytest.approx(1 - dropout_p, abs=2e-3)
    for axis in range(4):
        assert torch.corrcoef(torch.stack([kept.flatten(), kept.roll(1, axis).flatten()]))[0, 1].abs() < 5e-3
