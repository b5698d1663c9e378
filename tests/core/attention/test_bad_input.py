"""Each mistake gets an error that names the argument, on every backend alike."""

import math
import re

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat import fa3

pytestmark = pytest.mark.parametrize("backend", ["cpu", "vanilla"])


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def zeros(*shape, dtype=torch.float32):
    return torch.zeros((), dtype=dtype).expand(shape)


def raises(message):
    return pytest.raises((ValueError, TypeError), match=re.escape(message))


DENSE = {
    "q has shape (5, 4, 8); it must be (batch, seqlen, heads, head_dim)": {"q": zeros(5, 4, 8)},
    "q has shape ()": {"q": zeros()},
    "k has shape (3, 6, 2, 8); it must be (batch = 2,": {"k": zeros(3, 6, 2, 8)},
    "v has shape (2, 7, 2, 8)": {"v": zeros(2, 7, 2, 8)},
    "k is of type NoneType": {"k": None},
    "v is of type list": {"v": [1.0]},
    "q has dtype torch.int64": {"q": zeros(2, 5, 4, 8, dtype=torch.int64)},
    "k has dtype torch.float16; it must be q's dtype": {"k": zeros(2, 6, 2, 8, dtype=torch.float16)},
    "k is on meta; it must be on q's device, cpu": {"k": torch.empty(2, 6, 2, 8, device="meta")},
    "k has 3 heads; that must divide the 4 heads of q": {"k": zeros(2, 6, 3, 8), "v": zeros(2, 6, 3, 8)},
    "k has 0 heads": {"k": zeros(2, 6, 0, 8), "v": zeros(2, 6, 0, 8)},
    "k has head_dim 16; it must equal that of q, 8": {"k": zeros(2, 6, 2, 16)},
    "the head_dim of q is 0": {"q": zeros(2, 5, 4, 0)},
    "the head_dim of q is 10000; it must be from 1 to 8192": {"q": zeros(2, 5, 4, 10000)},
    "the length of q is 2147483648": {"q": zeros(2, 2**31, 4, 8)},
    "the length of k is 2147483648": {"k": zeros(2, 2**31, 2, 8), "v": zeros(2, 2**31, 2, 8)},
    "the number of heads of q is 131072": {"q": zeros(2, 5, 2**17, 8)},
    "the batch size of q is 33554432": dict.fromkeys("qkv", zeros(2**25, 1, 1, 8)),
    "window_size is 3; it must be a pair": {"window_size": 3},
    "window_size is 1.5; it must be a whole number": {"window_size": (1.5, 0)},
    "softmax_scale is nan": {"softmax_scale": math.nan},
    "softmax_scale is 1e+60": {"softmax_scale": 1e60},
    "softmax_scale is 'big'; it must be a number": {"softmax_scale": "big"},
    "softmax_scale requires a gradient": {"softmax_scale": torch.ones((), requires_grad=True)},
    "softcap is -1.0": {"softcap": -1.0},
    "softcap is 1e+60": {"softcap": 1e60},
    "dropout_p is 1.0": {"dropout_p": 1.0},
    "dropout_p has shape (2, 6); it must be a number": {"dropout_p": zeros(2, 6)},
    "softcap has shape (4,); it must be a number": {"softcap": zeros(4)},
    "causal has shape (5, 6); it must be True or False": {"causal": zeros(5, 6, dtype=torch.bool)},
    "dropout_p is -0.1": {"dropout_p": -0.1},
    "alibi_slopes has shape (2,); it must be (heads = 4)": {"alibi_slopes": zeros(2)},
    "alibi_slopes has shape (3, 4)": {"alibi_slopes": zeros(3, 4)},
    "alibi_slopes is of type list": {"alibi_slopes": [0.1] * 4},
    "s_aux has shape (1, 4)": {"s_aux": zeros(1, 4)},
    "k_scale needs an int8, fp8 or packed int4 k": {"k_scale": zeros()},
    "block_size is None; it is needed with block_mask": {"block_mask": zeros(1, 1, 1, 1, dtype=torch.bool)},
    "block_size needs block_indices or block_mask": {"block_size": 4},
    "block_size is 0": {"block_mask": zeros(1, 1, 1, 1, dtype=torch.bool), "block_size": 0},
    "block_size is (2, 2)": {"block_indices": zeros(2, 5, 2, 1, dtype=torch.int32), "block_size": (2, 2)},
    "block_mask has dtype torch.float32": {"block_mask": zeros(1, 1, 2, 2), "block_size": 4},
    "q_blocks = 2, k_blocks = 2)": {"block_mask": zeros(1, 1, 2, 1, dtype=torch.bool), "block_size": 4},
    "block_indices has dtype torch.float32": {"block_indices": zeros(2, 5, 2, 1), "block_size": 4},
    "heads_k = 2 or 1, topk)": {"block_indices": zeros(2, 5, 4, 1, dtype=torch.int32), "block_size": 4},
    "attn_mask has dtype torch.float32": {"attn_mask": zeros(5, 6)},
    "attn_mask has shape (2, 6); it must broadcast to (batch = 2, heads = 4,": {"attn_mask": zeros(2, 6) > 0},
    "attn_mask has shape (2, 1, 6); it must broadcast": {"attn_mask": zeros(2, 1, 6) > 0},
    "attn_mask is on meta": {"attn_mask": torch.empty(5, 6, dtype=torch.bool, device="meta")},
    "attn_bias has dtype torch.bool": {"attn_bias": zeros(5, 6) > 0},
    "attn_bias has shape (1, 2, 4, 5, 6); it must broadcast": {"attn_bias": zeros(1, 2, 4, 5, 6)},
    "attn_bias has shape (5, 7); it must broadcast": {"attn_bias": zeros(5, 7)},
    "attn_bias is of type float": {"attn_bias": 1.0},
    "key_ranges has dtype torch.float32": {"key_ranges": zeros(2, 5, 2)},
    "key_ranges has shape (5, 2)": {"key_ranges": zeros(5, 2, dtype=torch.int32)},
    "key_ranges[0, 0] = [0, 7]; both ends must be from 0 to 6": {"key_ranges": ints(0, 7).expand(2, 5, 2)},
    "key_ranges[0, 0] = [-1, 3]": {"key_ranges": ints(-1, 3).expand(1, 5, 2)},
    "tree_mask has dtype torch.int32": {"tree_mask": zeros(1, 5, 5, dtype=torch.int32)},
    "tree_mask has shape (1, 5, 6)": {"tree_mask": zeros(1, 5, 6) > 0},
    "pass only one": {"block_indices": ints(0), "block_mask": ints(0), "block_size": 4},
}

VARLEN = {
    "q has shape (1, 9, 4, 8); it must be (total_q,": {"q": zeros(1, 9, 4, 8)},
    "cu_seqlens_k[2] = 4 is less than cu_seqlens_k[1] = 6; offsets must not decrease": {"cu_seqlens_k": ints(0, 6, 4)},
    "cu_seqlens_q[0] = -1; offsets must not be negative": {"cu_seqlens_q": ints(-1, 5, 9)},
    "cu_seqlens_q[1] = -1 is less than": {"cu_seqlens_q": ints(0, -1, 3)},
    "cu_seqlens_q[2] = 10; offsets must not exceed the 9 tokens": {"cu_seqlens_q": ints(0, 5, 10)},
    "cu_seqlens_k[2] = 1099511627776": {"cu_seqlens_k": torch.tensor([0, 5, 2**40])},
    "cu_seqlens_k has shape (2,); it must be (batch + 1 = 3)": {"cu_seqlens_k": ints(0, 9)},
    "cu_seqlens_q has shape (0,)": {"cu_seqlens_q": ints()},
    "cu_seqlens_q has shape ()": {"cu_seqlens_q": torch.tensor(3)},
    "cu_seqlens_q has dtype torch.float32": {"cu_seqlens_q": torch.tensor([0.0, 4, 9])},
    "cu_seqlens_k is of type list": {"cu_seqlens_k": [0, 4, 9]},
    "max_seqlen_q is 4; it must cover the 5 tokens of sequence 1": {"max_seqlen_q": 4},
    "max_seqlen_k is 0; it must cover": {"max_seqlen_k": torch.tensor(0)},
    "max_seqlen_k is -1": {"max_seqlen_k": -1},
    "the key extent of block_mask is 4": {"block_mask": zeros(1, 1, 2, 1, dtype=torch.bool), "block_size": 4},
    "the key extent of attn_mask is 4": {"attn_mask": zeros(9, 4) > 0},
    "the query extent of attn_bias is 4": {"attn_bias": zeros(4, 9)},
    "the query extent of tree_mask is 4": {"tree_mask": zeros(1, 4, 4) > 0},
    "key_ranges[0] = [0, 9]": {"key_ranges": ints(0, 9).expand(9, 2)},
    "block_table[1, 1] = 7; a page in use must be from 0 to 2": {
        **dict.fromkeys("kv", zeros(3, 4, 2, 8)),
        "block_table": torch.tensor([[0, -1], [1, 7]]),
    },
    "the capacity of block_table is 4; it must cover the 5 tokens": {
        **dict.fromkeys("kv", zeros(3, 4, 2, 8)),
        "block_table": torch.tensor([[0], [1]]),
    },
}

PAGES = torch.tensor([[0, 1], [2, -1]])
INT8 = {"k_cache": torch.ones(3, 6, 2, 8, dtype=torch.int8)}
CACHE = {
    "cache_seqlens[1] = 5, and k adds 2; the sum must not exceed the capacity of k_cache, 6": {
        "cache_seqlens": ints(1, 5)
    },
    "cache_seqlens[0] = -1": {"cache_seqlens": ints(-1, 0)},
    "cache_seqlens is 1099511627776": {"cache_seqlens": 2**40},
    "cache_seqlens has shape (3,)": {"cache_seqlens": ints(1, 2, 3)},
    "cache_seqlens is None": {"cache_seqlens": None},
    "cache_seqlens is 'one'; it must be a number": {"cache_seqlens": ["one", 2]},
    "q has shape ()": {"q": zeros(), "cache_seqlens": 1},
    "cache_batch_idx[1] = 3; it must be from 0 to 2": {"cache_batch_idx": ints(0, 3)},
    "cache_batch_idx[0] = -1": {"cache_batch_idx": ints(-1, 0)},
    "cache_leftpad[0] = 2; it must be from 0 to 1": {"cache_leftpad": ints(2, 0)},
    "block_table[1, 1] = -1": {"block_table": PAGES, "cache_seqlens": ints(1, 5)},
    "block_table[0, 0] = 3": {"block_table": PAGES + 3},
    "block_table has 1 rows": {"block_table": PAGES[:1]},
    "v is of type NoneType": {"v": None},
    "v has shape (2, 3, 2, 8)": {"v": zeros(2, 3, 2, 8)},
    "v has dtype torch.float16": {"v": zeros(2, 2, 2, 8, dtype=torch.float16)},
    "v_cache is an expanded view": {"v_cache": zeros(3, 6, 2, 8)},
    "k_scale is needed": INT8,
    "k_scale has shape (2,); it must broadcast to (3, 6, 2, 8)": INT8 | {"k_scale": zeros(2)},
    "eight int4 values a word": {"k_cache": torch.ones(3, 6, 2, 8, dtype=torch.int32), "k_scale": zeros()},
    "rotary_cos has 4 positions; sequence 1 needs 5": {"rotary_cos": zeros(4, 2), "rotary_sin": zeros(4, 2)},
    "rotary_cos and rotary_sin are both needed": {"rotary_cos": zeros(9, 2)},
    "rotary_cos rotates 16 channels": {"rotary_cos": zeros(9, 8), "rotary_sin": zeros(9, 8)},
    "rotary_cos needs new k and v": {"k": None, "v": None, "rotary_cos": zeros(9, 2), "rotary_sin": zeros(9, 2)},
    "s_aux has shape (3,)": {"s_aux": zeros(3)},
    "the key extent of attn_mask is 2": {"attn_mask": zeros(2) > 0},
    "key_ranges[0, 0] = [0, 7]": {"key_ranges": ints(0, 7).expand(1, 2, 2)},
    "num_splits is -1": {"num_splits": -1},
}


@pytest.mark.parametrize("message", DENSE)
def test_dense(message, backend):
    arguments = {"q": zeros(2, 5, 4, 8), "k": zeros(2, 6, 2, 8), "v": zeros(2, 6, 2, 8)}
    with raises(message):
        fa.flash_attn_func(**arguments | DENSE[message], backend=backend)


@pytest.mark.parametrize("message", VARLEN)
def test_varlen(message, backend):
    arguments = {"q": zeros(9, 4, 8), "k": zeros(9, 2, 8), "v": zeros(9, 2, 8), "max_seqlen_q": 5, "max_seqlen_k": 5}
    arguments |= dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], ints(0, 4, 9))
    with raises(message):
        fa.flash_attn_varlen_func(**arguments | VARLEN[message], backend=backend)


@pytest.mark.parametrize("message", CACHE)
def test_a_refused_append_leaves_the_cache_as_it_was(message, backend):
    arguments = {"q": zeros(2, 2, 4, 8), "k_cache": torch.randn(3, 6, 2, 8), "v_cache": torch.randn(3, 6, 2, 8)}
    arguments |= {"k": zeros(2, 2, 2, 8), "v": zeros(2, 2, 2, 8), "cache_seqlens": ints(1, 3)} | CACHE[message]
    before = {name: arguments[name].clone() for name in ("k_cache", "v_cache")}
    with raises(message):
        fa.flash_attn_with_kvcache(**arguments, backend=backend)
    assert all(torch.equal(arguments[name], cache) for name, cache in before.items())


def test_a_bool_counts_as_a_whole_number(backend):
    q = torch.randn(1, 5, 2, 8)
    got, want = (fa.flash_attn_func(q, q, q, window_size=sides, backend=backend) for sides in [(True, False), (1, 0)])
    assert torch.equal(got, want)


def test_packed_forms(backend):
    with raises("qkv has shape (2, 5, 2, 4, 8); it must be (batch, seqlen, 3, heads, head_dim)"):
        fa.flash_attn_qkvpacked_func(zeros(2, 5, 2, 4, 8), backend=backend)
    with raises("kv has shape (5, 4, 8); it must be (total, 2, heads, head_dim)"):
        fa.flash_attn_varlen_kvpacked_func(
            zeros(5, 4, 8), zeros(5, 4, 8), ints(0, 5), ints(0, 5), 5, 5, backend=backend
        )


@pytest.mark.parametrize("offsets", [[0, 4, 9], torch.tensor(9), ints()], ids=str)
@pytest.mark.parametrize("option", [{"cache_seqlens": 6}, {"q_descale": zeros()}], ids=str)
def test_offsets_that_are_needed_for_the_batch_size(offsets, option, backend):
    cache = zeros(2, 6, 2, 8)
    with raises("cu_seqlens_q "):
        fa3.flash_attn_with_kvcache(zeros(9, 4, 8), cache, cache, cu_seqlens_q=offsets, **option, backend=backend)


def test_gradients_through_a_paged_cache(backend):
    q, cache = torch.randn(2, 1, 4, 8, requires_grad=True), torch.zeros(3, 6, 2, 8)
    offsets = ints(0, 1, 2)
    for out in (
        fa.flash_attn_with_kvcache(q, cache, cache, cache_seqlens=2, block_table=PAGES, backend=backend),
        fa.flash_attn_varlen_func(q[:, 0], cache, cache, offsets, offsets, 1, 1, block_table=PAGES, backend=backend),
    ):
        with pytest.raises(NotImplementedError, match="no gradient through a paged cache"):
            out.sum().backward()
