"""The alias behaves as the release that the placeholder stands for."""

from importlib import import_module

import pytest
import torch
from torch.testing import assert_close

import flash_attn_compat as today
from flash_attn_compat import install
from flash_attn_compat._integrations.alias import contents
from tests.support.formulas import assert_same, leaves

CU = torch.tensor([0, 2, 5], dtype=torch.int32)


@pytest.fixture
def interface(sandbox, monkeypatch):
    def of_release(version):
        monkeypatch.setattr(contents, "placeholder_version", lambda: version)
        install()
        return import_module("flash_attn.flash_attn_interface")

    return of_release


@pytest.mark.parametrize("version", ["1.0.9", "2.0.4"])
@pytest.mark.parametrize(("queries", "keys"), [(3, 7), (7, 3), (1, 4), (4, 4)])
def test_before_2_1_the_first_query_lines_up_with_the_first_key(interface, version, queries, keys):
    old, (q, kv) = interface(version), leaves((2, queries, 2, 8), (2, keys, 2, 2, 8))
    heads_first = (x.transpose(1, 2) for x in (q, *kv.unbind(2)))
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)
    lengths = torch.arange(3) * queries, torch.arange(3) * keys, queries, keys
    for actual in [
        import_module("flash_attn").flash_attn_func(q, *kv.unbind(2), causal=True),
        old.flash_attn_kvpacked_func(q, kv, 0.0, None, True),
        old.FlashAttnFunc.apply(q, *kv.unbind(2), 0.0, None, True, False),
        old.flash_attn_varlen_func(q.flatten(0, 1), *kv.flatten(0, 1).unbind(1), *lengths, causal=True),
        old.flash_attn_varlen_kvpacked_func(q.flatten(0, 1), kv.flatten(0, 1), *lengths, causal=True),
    ]:
        assert_same(actual.view_as(expected), expected, [q, kv])


def test_what_lacks_that_mask_refuses(interface):
    old, q, k = interface("2.0.4"), torch.randn(1, 3, 2, 8), torch.randn(1, 7, 2, 8)
    layer = import_module("flash_attn.modules.mha").FlashCrossAttention(causal=True)
    for call in [
        lambda k: old._flash_attn_forward(q, k, k, 0.0, None, True, False)[0],
        lambda k: old.flash_attn_cuda.fwd(q, k, k, None, 0.0, None, True, False, None)[0],
        lambda k: import_module("flash_attn_2_cuda").fwd(q, k, k, None, 0.0, None, True, False, None)[0],
        lambda k: layer(q, torch.stack([k, k], 2)),
    ]:
        assert_close(call(q), today.flash_attn_func(q, q, q, causal=True))
        with pytest.raises(NotImplementedError, match=r"before flash-attn 2\.1"):
            call(k)


def test_flash_attn_func_of_1_0_takes_packed_sequences(interface):
    qkv = torch.randn(5, 3, 2, 8)
    expected = today.flash_attn_varlen_qkvpacked_func(qkv, CU, 3, causal=True)
    assert_close(interface("1.0.9").flash_attn_func(qkv, CU, 0.0, 3, causal=True), expected)


def test_2_5_has_its_order_of_arguments_and_its_lse(interface):
    old, (q, k, v), slopes = interface("2.5.8"), torch.randn(3, 5, 2, 8), torch.tensor([0.5, 0.1])
    first = q, k, v, CU, CU, 3, 3, 0.0, 0.3, True, (1, 0)
    out, lse, _ = old.flash_attn_varlen_func(*first, slopes, False, True)
    expected, packed, _ = today.flash_attn_varlen_func(*first, alibi_slopes=slopes, return_attn_probs=True)
    assert_close((out, lse[0, :, :2], lse[1]), (expected, packed[:, :2], packed[:, 2:]))
    cached = q[None], k[None], v[None], None, None, None, None, 4, None
    expected = today.flash_attn_with_kvcache(*cached, softmax_scale=0.3, causal=True)
    assert_close(old.flash_attn_with_kvcache(*cached, None, 0.3, True), expected)


def test_2_6_has_its_results(interface):
    q = torch.randn(5, 2, 8)
    results = interface("2.6.3")._flash_attn_varlen_forward(q, q, q, CU, CU, 3, 3, 0.0, 0.5, causal=False)
    direct = import_module("flash_attn_2_cuda").fwd(
        *[q[None]] * 3, None, None, 0.0, 0.5, False, -1, -1, 0.0, False, None
    )
    assert len(results) == len(direct) == 8
    assert_close(results[4], today.flash_attn_varlen_func(q, q, q, CU, CU, 3, 3, softmax_scale=0.5))
    assert len(import_module("flash_attn.bert_padding").unpad_input(q, torch.ones(5, 2))) == 4
