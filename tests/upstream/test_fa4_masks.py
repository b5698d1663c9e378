"""FlashAttention-4's and vLLM's spellings of masks."""

import math
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from flash_attn_compat import cute, vllm
from flash_attn_compat.cute import interface
from flash_attn_compat.cute.block_sparsity import BlockSparseTensorsTorch
from tests.support.attention.oracle import attention, visible
from tests.support.formulas import assert_same, leaves


def offsets(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def listed(mask):
    return mask.sum(-1).int(), mask.int().argsort(descending=True, stable=True).int()


def pairs(blocks, seqlen_q, seqlen_k):
    return blocks.repeat_interleave(4, -2).repeat_interleave(8, -1)[..., :seqlen_q, :seqlen_k]


@pytest.mark.parametrize("causal", [False, True])
def test_a_query_sees_the_blocks_of_both_lists(causal):
    inputs = q, k, v = leaves((2, 10, 3, 8), (2, 21, 3, 8), (2, 21, 3, 8), dtype=torch.float32)
    partial, full = torch.rand(2, 1, 3, 3) < 0.4, torch.rand(1, 3, 3, 3) < 0.3
    lists = BlockSparseTensorsTorch(*listed(partial), *listed(full), block_size=(4, 8))
    out, _ = cute.flash_attn_func(q, k, v, causal=causal, block_sparse_tensors=lists, block_sparse_tensors_bwd=lists)
    seen = pairs(partial | full, 10, 21) & visible(10, 21, causal)
    assert_same(out, torch.stack([attention(q[b], k[b], v[b], seen[b])[0] for b in range(2)]).float(), inputs)
    with pytest.raises(ValueError, match="block_sparse_tensors has no block_size"):
        cute.flash_attn_func(q, k, v, block_sparse_tensors=lists._replace(block_size=None))


def test_the_flat_lists_of_a_packed_batch():
    lengths = [(10, 21), (3, 7), (5, 12)]
    (cu_q, cu_k), (q, k, v) = map(offsets, zip(*lengths, strict=True)), torch.randn(3, 40, 2, 8)
    masks = [torch.rand(2, math.ceil(n / 4), math.ceil(m / 8)) < 0.6 for n, m in lengths]
    counts, indices = (torch.cat([x.flatten(1) for x in part], 1) for part in zip(*map(listed, masks), strict=True))
    rows, entries = offsets([x.shape[1] for x in masks]), offsets([x[0].numel() for x in masks])
    lists = BlockSparseTensorsTorch(counts, indices, None, None, rows, entries, (4, 8))
    out = vllm.flash_attn_varlen_func(q, k, v, 10, cu_q, 21, cu_k, block_sparse_tensors=lists)
    for b, mask in enumerate(masks):
        i, j = slice(*cu_q[b : b + 2]), slice(*cu_k[b : b + 2])
        assert_close(out[i], attention(q[i], k[j], v[j], pairs(mask, *lengths[b]))[0].float())


def test_gathered_keys_have_gradients():
    inputs = q, k, v = leaves((1, 5, 4, 8), (1, 12, 1, 8), (1, 12, 1, 8), dtype=torch.float32)
    indices = torch.randint(-1, 12, (1, 5, 4), dtype=torch.int32)
    seen = (indices[0, ..., None] == torch.arange(12)).any(1)
    out, _ = cute.flash_attn_func(q, k, v, gather_kv_indices=indices)
    assert_same(out[0], attention(q[0], k[0], v[0], seen)[0].float(), inputs)


def test_vllms_sparse_latent_attention_shares_one_flat_cache():
    q, q_v, cache = torch.randn(6, 4, 8), torch.randn(6, 4, 16), torch.randn(30, 1, 24)
    indices, counts = torch.rand(6, 30).argsort()[:, :5].int(), torch.tensor([5, 0, 1, 3, 5, 2], dtype=torch.int32)
    out, lse = vllm.flash_attn_varlen_func(
        q, cache[..., 16:], cache[..., :16], 1, offsets([1] * 6), 30, offsets([0] * 6), torch.full((6,), 30), q_v,
        softmax_scale=0.2, gather_kv_indices=indices, gather_kv_valid_length=counts, fa_version=4,
        return_softmax_lse=True,
    )  # fmt: skip
    seen = torch.stack([torch.isin(torch.arange(30), row[:n]) for row, n in zip(indices, counts, strict=True)])
    want, want_lse = attention(torch.cat([q_v, q], -1), cache, cache[..., :16], seen, 0.2)
    assert_close((out, lse), (want.float(), want_lse.T.float()))


@pytest.mark.parametrize(("causal", "window"), [(True, (-1, -1)), (False, (2, 2))])
def test_each_sequence_is_causal_or_not(causal, window):
    lengths, flags = [(4, 6), (5, 3), (3, 7)], torch.tensor([1, 1, 0], dtype=torch.int32)
    (cu_q, cu_k), (q, k, v) = map(offsets, zip(*lengths, strict=True)), torch.randn(3, 16, 2, 8)
    out = vllm.flash_attn_varlen_func(
        q, k, v, 5, cu_q, 7, cu_k, causal=causal, window_size=window, dynamic_causal=flags
    )
    for b, flag in enumerate(flags):
        i, j = slice(*cu_q[b : b + 2]), slice(*cu_k[b : b + 2])
        assert_close(out[i], attention(q[i], k[j], v[j], visible(*lengths[b], bool(flag), window))[0].float())


def test_a_mask_function_goes_to_the_real_one_with_the_arguments_that_were_given(monkeypatch):
    class OnCuda(torch.Tensor):
        is_cuda = True

    x = torch.ones(1, 4, 2, 8).as_subclass(OnCuda)
    with pytest.raises(NotImplementedError, match=r"^mask_mod needs the real FlashAttention-4.* attn_mask"):
        cute.flash_attn_func(x, x, x, mask_mod=print)
    monkeypatch.setattr(interface, "import_real", lambda name: SimpleNamespace(flash_attn_func=dict))
    assert cute.flash_attn_func(x, x, x, causal=True, mask_mod=print).keys() == {"q", "k", "v", "causal", "mask_mod"}
