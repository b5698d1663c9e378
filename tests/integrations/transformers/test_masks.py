"""Mask functions, against what transformers makes of them for SDPA."""

import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from transformers import masking_utils as hf

from flash_attn_compat._integrations.transformers import attention as module
from flash_attn_compat._integrations.transformers.attention import attention
from flash_attn_compat._integrations.transformers.deferred import source_of
from flash_attn_compat._integrations.transformers.masks import make_mask
from tests.support.tiny_transformers import VERSION_4

CAUSAL = hf.causal_mask_function


def sizes(queries, keys, first=0):
    if VERSION_4:
        return {"batch_size": 2, "kv_length": keys, "cache_position": torch.arange(queries) + first}
    return {"batch_size": 2, "kv_length": keys, "q_length": queries, "q_offset": first}


def same_group(groups):
    return lambda b, h, q, k: (groups[b, q] == groups[b, k]) & (groups[b, q] > 0)


def any_function(rng, length):
    ids = (torch.rand(2, length) < 0.2).cumsum(1)
    return rng.choice([
        CAUSAL,
        hf.sliding_window_causal_mask_function(rng.randint(1, 40)),
        hf.chunked_causal_mask_function(rng.randint(1, 9), torch.tensor([0, rng.randint(0, 3)])),
        hf.and_masks(CAUSAL, hf.packed_sequence_mask_function(ids)),
        hf.and_masks(hf.sliding_window_causal_mask_function(3), hf.packed_sequence_mask_function(ids)),
        hf.packed_sequence_mask_function(ids),
        hf.or_masks(hf.sliding_window_causal_mask_function(3), same_group(ids * (ids % 2))),
        lambda b, h, q, k: (q - k).abs() <= 2,
        lambda b, h, q, k: (q + k + b) % 3 == 0,
        lambda b, h, q, k: k < q - 2,
    ])  # fmt: skip


def any_padding(rng, length):
    places, cut = torch.arange(length), torch.tensor([[0], [rng.randrange(length)]])
    return rng.choice([None, None, places >= cut, places < length - cut, torch.rand(2, length) < 0.7])


def test_any_mask_gives_sdpas_answer():
    rng = random.Random(0)
    for _ in range(200):
        queries, cached, dropped, spare = rng.choice([1, 7, 40]), *(rng.choice([0, 0, 5]) for _ in range(3))
        length = dropped + cached + queries + spare
        call = sizes(queries, length - dropped, dropped + cached) | {"kv_offset": dropped}
        call |= {"mask_function": any_function(rng, length), "attention_mask": any_padding(rng, length)}
        q, (k, v) = (
            torch.randn(2, 2, queries, 8, requires_grad=rng.random() < 0.5),
            torch.randn(2, 2, 2, length - dropped, 8),
        )
        dense, mask = hf.sdpa_mask(**call, allow_is_causal_skip=False), make_mask(True, **call)
        got = attention(None, q, k, v, mask)[0]
        assert source_of(mask) is not None, "the dense mask was never needed"
        assert_close(got, scaled_dot_product_attention(q, k, v, dense).transpose(1, 2), atol=1e-5, rtol=1e-4)
        assert mask.equal(dense)


def test_accelerators_get_padding_as_offsets(calls):
    tokens = torch.tensor([[1, 1, 0, 1, 1, 0], [0, 0, 1, 1, 1, 1]]).bool()
    q, k, v = torch.randn(3, 2, 6, 2, 8)
    mask = make_mask(True, **sizes(6, 6), attention_mask=tokens)
    got = module._unpadded(q, k, v, source_of(mask), {})
    assert calls[0].layout.cu_seqlens_k.tolist() == [0, 4, 8]
    assert_close(got[tokens], attention(None, *(x.transpose(1, 2) for x in (q, k, v)), mask)[0][tokens])


def test_long_masks_take_their_cheapest_form():
    length = 2**17  # too long to look at every pair
    ids = (torch.arange(length) // 50_000).expand(2, -1)
    window = hf.sliding_window_causal_mask_function(1000)
    functions = CAUSAL, window, hf.and_masks(window, hf.packed_sequence_mask_function(ids))
    causal, windowed, packed = (source_of(make_mask(True, **sizes(length, length), mask_function=f)) for f in functions)
    assert [x.window for x in (causal, windowed, packed)] == [(-1, 0), (999, 0), (999, 0)]
    assert causal.ranges is windowed.ranges is None
    assert packed.sequences.cu_seqlens[:4].tolist() == [0, 50_000, 100_000, length]


def test_spans_become_key_ranges():
    spans = same_group(torch.tensor([0, 1, 1, 1, 0]).expand(2, -1))
    pattern = source_of(make_mask(True, **sizes(5, 5), mask_function=hf.or_masks(CAUSAL, spans)))
    assert pattern.dense is None
    assert pattern.ranges[0].tolist() == [[0, 1], [0, 4], [0, 4], [0, 4], [0, 5]]


@pytest.mark.parametrize("boolean", [False, True])
def test_a_model_may_change_its_mask(boolean):
    q, k, v = torch.randn(3, 2, 1, 4, 8)
    bias, mask = torch.randn(4, 4), make_mask(boolean, **sizes(4, 4))
    assert_close(attention(None, q, k, v, bias + mask)[0], attention(None, q, k, v, position_bias=bias)[0])
    mask[..., 3] = mask[0, 0, 0, 0]  # every query now sees the last key
    assert not attention(None, q, k, v, mask)[0][:, 0].allclose(v[:, :, 0])


def test_top_k_indices_and_sinks_of_each_query():
    q, k, v = torch.randn(3, 1, 2, 3, 8)
    indices, sinks = torch.tensor([[[0, -1], [1, 0], [2, 0]]], dtype=torch.int32), torch.randn(1, 2, 3, 1)
    scores = (q @ k.mT / 8**0.5).masked_fill(torch.tensor([[0, 1, 1], [0, 0, 1], [0, 1, 0]]).bool(), -torch.inf)
    right = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ v
    assert_close(attention(None, q, k, v, indices=indices, sinks=sinks)[0], right.transpose(1, 2))
