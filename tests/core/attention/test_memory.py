"""What a call may write to, and what it must leave as it is."""

import pytest
import torch
from torch.testing import assert_close

import flash_attn_compat as fa
from flash_attn_compat import fa3, vllm
from flash_attn_compat.flash_attn_interface import _flash_attn_backward, _flash_attn_forward

BACKENDS = ["cpu", "torch", "vanilla"]
OFFSETS = torch.tensor([2, 5, 9], dtype=torch.int32)


@pytest.mark.parametrize("backend", BACKENDS)
def test_offsets_may_start_above_zero(backend):
    q, k, v = inputs = [x.requires_grad_() for x in torch.randn(3, 11, 2, 8)]
    padded = [x.index_fill(0, torch.tensor([0, 1, 9, 10]), torch.nan) for x in inputs]
    out = fa.flash_attn_varlen_func(*padded, OFFSETS, OFFSETS, 4, 4, causal=True, backend=backend)
    want = fa.flash_attn_varlen_func(q[2:], k[2:], v[2:], OFFSETS - 2, OFFSETS - 2, 4, 4, causal=True)
    assert_close(out, torch.cat([torch.zeros(2, 2, 8), want]))
    assert_close(*(torch.autograd.grad(x.square().sum(), inputs) for x in (out, want)))


@pytest.mark.parametrize("backend", ["cpu", "vanilla"])
def test_the_offsets_of_new_tokens_may_start_above_zero(backend):
    (q, k, v), caches, lengths = torch.randn(3, 11, 2, 8), torch.zeros(2, 2, 6, 2, 8), torch.tensor([1, 0])
    fa3.flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=lengths, cu_seqlens_q=OFFSETS, cu_seqlens_k_new=OFFSETS, backend=backend
    )
    assert torch.equal(caches[0, 0, 1:4], k[2:5]) and torch.equal(caches[1, 1, :4], v[5:9])
    assert caches.count_nonzero() == 2 * 7 * 16


def test_the_rows_that_a_call_leaves_out_keep_what_they_held():
    q, out = torch.randn(11, 2, 8), torch.full((11, 2, 8), 7.0)
    want = fa.flash_attn_varlen_func(q, q, q, OFFSETS, OFFSETS, 4, 4)
    vllm.flash_attn_varlen_func(q, q, q, 4, OFFSETS, 4, OFFSETS, out=out)
    assert torch.equal(out[2:9], want[2:9]) and (out[:2] == 7).all() and (out[9:] == 7).all()


def test_an_output_that_overlaps_itself_is_refused():
    q, out = torch.randn(11, 2, 8), torch.zeros(96).as_strided((11, 2, 8), (8, 8, 1))
    with pytest.raises(ValueError, match="out overlaps itself"):
        vllm.flash_attn_varlen_func(q, q, q, 4, OFFSETS, 4, OFFSETS, out=out)


def test_gradients_that_overlap_are_refused_and_interleaved_ones_are_not():
    (q, k, v, dout), options = torch.randn(4, 1, 6, 2, 8), (0.0, None, False, -1, -1, 0.0, None, False)
    out, lse, _, _ = _flash_attn_forward(q, k, v, *options)
    packed = torch.zeros(1, 7, 3, 2, 8)
    dq, dk, dv = packed[:, :6].unbind(2)
    with pytest.raises(ValueError, match="dv overlaps dk"):
        _flash_attn_backward(dout, q, k, v, out, lse, dq, dk, packed[:, 1:, 1], *options)
    assert not packed.any()
    _flash_attn_backward(dout, q, k, v, out, lse, dq, dk, dv, *options)
    assert packed[:, :6].all()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("views", "message"),
    [
        (lambda x: (x[:, :8], x[:, 1:]), "v_cache overlaps k_cache"),
        (lambda x: (x.as_strided((1, 8, 1, 8), (0, 4, 0, 1)), x[:, 1:].clone()), "k_cache overlaps itself"),
    ],
)
def test_caches_that_overlap_are_refused(views, message, backend):
    buffer, (k, v) = torch.zeros(1, 9, 1, 8), torch.randn(2, 1, 2, 1, 8)
    with pytest.raises(ValueError, match=message):
        fa.flash_attn_with_kvcache(k, *views(buffer), k, v, cache_seqlens=0, backend=backend)
    assert not buffer.any()


@pytest.mark.parametrize("backend", BACKENDS)
def test_values_may_lie_a_few_pages_after_their_keys_unless_those_pages_are_in_use(backend):
    pool, (q, k, v) = torch.zeros(8, 4, 1, 8), torch.randn(3, 1, 6, 1, 8)

    def append(*pages):
        options = {"cache_seqlens": 0, "block_table": torch.tensor([pages]), "backend": backend}
        return fa.flash_attn_with_kvcache(q, pool[:-1], pool[1:], k, v, **options)

    with pytest.raises(ValueError, match="v_cache overlaps k_cache"):
        append(2, 3, -1)
    assert not pool.any()
    assert_close(append(4, 0, 1), fa.flash_attn_func(q, k, v))
