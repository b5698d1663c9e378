import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

from flash_attn_compat import KVCache
from flash_attn_compat._integrations.transformers import cache as module
from tests.support.tiny_transformers import CACHE, MASKS, batch, generated_logits, pair

STORAGE = {"int8": torch.int8, "fp8": torch.float8_e4m3fn, "int4": torch.int32}


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}], ids=["greedy", "beams"])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_generating_gives_eagers_answer(implementation, monkeypatch, kind, options):
    monkeypatch.setattr(module, "_SPARE", 0)
    ours, eager = pair(implementation, kind)
    for inputs in batch(MASKS["left"]), batch(["1"]):  # the second outgrows its buffers
        got = generated_logits(ours, inputs, **options, **{CACHE: KVCache(ours.config)})
        assert_close(got, generated_logits(eager, inputs, **options), atol=1e-4, rtol=1e-4)


def test_an_encoder_decoder(implementation):
    layers = {"encoder_layers": 1, "decoder_layers": 2, "decoder_attention_heads": 4, "init_std": 0.3}
    ours, eager = pair(implementation, "bart", transformers.AutoModelForSeq2SeqLM, **layers)
    inputs = batch(MASKS["right"])
    got = generated_logits(ours, inputs, **{CACHE: KVCache(ours.config)})
    assert_close(got, generated_logits(eager, inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("quantize", [None, *STORAGE])
def test_the_kernels_read_the_cache_where_it_lies(implementation, calls, quantize):
    ours, eager = pair(implementation, "gemma2")
    inputs, caches = batch(MASKS["left"]), [KVCache(ours.config, quantize) for _ in range(2)]
    got = generated_logits(ours, inputs, num_beams=2, **{CACHE: caches[0]})
    for layer, steps in zip(caches[0].layers, (calls[2::2], calls[3::2]), strict=True):
        assert {call.k.dtype for call in steps} == {STORAGE.get(quantize, torch.float32)}
        assert {call.k.untyped_storage().data_ptr() for call in steps} == {layer.buffers[0].data_ptr()}
    # Eager attention gets the same values, dequantised.
    assert_close(got, generated_logits(eager, inputs, num_beams=2, **{CACHE: caches[1]}), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("quantize", "error"), [("int8", 0.01), ("fp8", 0.04), ("int4", 0.15)])
def test_quantised_keys_stay_close(quantize, error):
    cache, keys = KVCache(transformers.LlamaConfig(num_hidden_layers=1), quantize), torch.randn(1, 2, 9, 80)
    cache.update(keys[:, :, :5], keys[:, :, :5], 0)
    for got in cache.update(keys[:, :, 5:], keys[:, :, 5:], 0):
        assert (got - keys).norm() < error * keys.norm()


def test_cropping_copying_and_changing_modes(implementation):
    (ours, eager), tokens = pair(implementation, "gemma2"), batch(["1" * 13])["input_ids"]
    with torch.inference_mode():
        ours(tokens, **{CACHE: (cache := KVCache(ours.config))})
    cache.crop(-4)
    tokens[:, 9:] += 1
    for reused in copy.deepcopy(cache), cache:
        assert_close(ours(tokens[:, 9:], **{CACHE: reused}).logits, eager(tokens).logits[:, 9:], atol=1e-4, rtol=1e-4)


def test_a_sliding_layer_stays_small():
    cache, x = KVCache(transformers.MistralConfig(num_hidden_layers=1, sliding_window=4)), torch.ones(1, 1, 100, 8)
    for _ in range(50):
        cache.update(x, x, 0)
    assert cache.layers[0].buffers[0].shape[2] < 1000
    with pytest.raises(ValueError, match="cannot crop 2000 tokens"):
        cache.crop(-2000)


def test_bad_arguments():
    with pytest.raises(ValueError, match="quantize is 'int2'"):
        KVCache(transformers.LlamaConfig(), "int2")
    with pytest.raises(TypeError, match="config is a str"):
        KVCache("int8")
