"""Tiny random models against transformers' eager attention. tests/vendors/frameworks reruns these more widely."""

import random
import sys

import pytest
import torch
import transformers
from torch.testing import assert_close

import flash_attn_compat
from tests.support.tiny_transformers import (
    CACHE,
    DECODERS,
    MASKS,
    VERSION_4,
    assert_same_tokens,
    batch,
    generated_logits,
    pair,
)


@pytest.mark.parametrize("padding", MASKS)
@pytest.mark.parametrize("kind", DECODERS)
def test_forward(implementation, calls, kind, padding):
    assert_same_tokens(*pair(implementation, kind), batch(MASKS[padding]))
    assert len(calls) == 2
    assert (calls[0].mask.window_left == 4) == (kind != "llama")
    assert (calls[0].scores.softcap == 1.5) == (kind == "gemma2")
    assert (calls[0].scores.s_aux is not None) == (kind == "gpt_oss")


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("rows", [MASKS["none"], MASKS["left"], ["111", "011"], ["11"]], ids=lambda rows: rows[-1])
@pytest.mark.parametrize("kind", DECODERS)
def test_generate(implementation, calls, kind, rows, cache):
    ours, eager = pair(implementation, kind)
    got = generated_logits(ours, batch(rows), cache_implementation=cache)
    assert_close(got, generated_logits(eager, batch(rows)), atol=1e-4, rtol=1e-4)
    assert len(calls) == 12


@pytest.mark.parametrize("padding", MASKS)
def test_modernbert_has_a_two_sided_window(implementation, calls, padding):
    settings = {"local_attention": 6, "global_attn_every_n_layers": 2, "cls_token_id": 1, "sep_token_id": 2}
    if VERSION_4 and implementation == "flash_attn_compat":
        with pytest.raises(ValueError, match=r"ModernBertModel takes no registered attention function.*install\(\)"):
            pair(implementation, "modernbert", transformers.AutoModel, **settings)
        return
    models = pair(implementation, "modernbert", transformers.AutoModel, reference_compile=False, **settings)
    assert_same_tokens(*models, batch(MASKS[padding]))
    assert [(call.mask.window_left, call.mask.window_right) for call in calls] == [(-1, -1), (3, 3)]


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("described_by", ["position_ids", "cu_seq_lens"])
def test_packed_sequences_do_not_see_each_other(implementation, calls, kind, described_by, use_cache):
    ours, eager = pair(implementation, kind)
    tokens, lengths = batch(["1" * 13])["input_ids"], [8, 1, 4]
    packing = {"position_ids": torch.cat([torch.arange(n) for n in lengths])[None]}
    if described_by == "cu_seq_lens":
        offsets = torch.tensor([0, 8, 9, 13], dtype=torch.int32)
        packing |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 8, "max_length_k": 8}
    with torch.no_grad():
        apart = torch.cat([eager(part).logits for part in tokens.split(lengths, 1)], 1)
        assert_close(ours(tokens, **packing, use_cache=use_cache).logits, apart, atol=1e-4, rtol=1e-4)
    assert calls[0].layout.cu_seqlens_q.tolist() == [0, 8, 9, 13]


@pytest.mark.parametrize("offsets", [[0, 5, 11, 12, 16, 24], [0, 5, 11, 15, 23]], ids=["of slots", "of tokens"])
def test_offsets_count_beside_padding(implementation, offsets):
    (ours, eager), inputs = pair(implementation, "llama"), batch(["1" * 11 + "0", "1" * 12])
    real, offsets = inputs["attention_mask"].bool(), torch.tensor(offsets, dtype=torch.int32)
    apart = torch.cat([eager(part[None]).logits[0] for part in inputs["input_ids"][real].split([5, 6, 4, 8])])
    assert_close(ours(**inputs, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits[real], apart, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("padding", MASKS)
def test_gradients(implementation, padding):
    inputs, gradients = batch(MASKS[padding]), []
    for model in pair(implementation, "gpt_oss"):
        model(**inputs).logits[inputs["attention_mask"].bool()].square().mean().backward()
        gradients.append({name: p.grad for name, p in model.named_parameters() if "self_attn" in name})
    assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_cache_grows_by_several_tokens_under_any_mask(implementation, kind):
    models, rng = pair(implementation, kind), random.Random(0)
    for _ in range(12):
        inputs = batch([[rng.random() < 0.7 for _ in range(9)] for _ in range(2)])
        mask, cut, logits = inputs["attention_mask"], rng.randint(1, 7), []
        for model in models:
            cache = {CACHE: transformers.DynamicCache()}
            with torch.no_grad():
                model(inputs["input_ids"][:, :cut], mask[:, :cut], **cache)
                logits.append(model(inputs["input_ids"][:, cut:], mask, **cache).logits[mask[:, cut:].bool()])
        assert_close(*logits, atol=1e-4, rtol=1e-4)


def test_a_loaded_model_can_switch(implementation, calls):
    _, model = pair(implementation, "llama")
    before = generated_logits(model, batch(MASKS["left"]))
    assert not calls
    model.set_attn_implementation(implementation)
    assert_close(generated_logits(model, batch(MASKS["left"])), before, atol=1e-4, rtol=1e-4)
    assert calls


def test_a_model_without_flash_attention_is_refused(implementation):
    with pytest.raises(ValueError, match="MptForCausalLM does not support flash attention"):
        pair(implementation, "mpt", d_model=32, n_heads=4, n_layers=1)


def test_padded_decoding_reads_the_cache_in_place(implementation, calls):
    generated_logits(pair(implementation, "llama")[0], batch(MASKS["left"]))
    assert calls[-1].layout.cache_leftpad.tolist() == [0, 4, 12]
    assert calls[-1].layout.cache_leftpad is calls[-2].layout.cache_leftpad, "the mask is read once for all layers"
    assert calls[-1].k.transpose(1, 2).is_contiguous()


def test_layers_that_share_a_mask_keep_their_own_sinks_scales_and_pins(implementation, calls):
    models = pair(implementation, "gpt_oss", num_hidden_layers=4, layer_types=["full_attention"] * 4)
    for model in models:
        model.model.layers[2].self_attn.scaling = 0.1
    last = models[0].model.layers[3].self_attn
    last.forward = flash_attn_compat.use_backend("vanilla")(last.forward)
    assert_same_tokens(*models, batch(MASKS["left"]))
    assert [call.options.backend for call in calls[2:]] == ["", "vanilla"]


def test_each_row_of_a_batch_may_be_packed(implementation):
    ours, eager = pair(implementation, "llama")
    inputs = {"input_ids": batch(["1" * 6] * 2)["input_ids"], "use_cache": False}
    inputs["position_ids"] = torch.tensor([[0, 1, 2, 0, 1, 2], [4, 5, 0, 0, 7, 8]])
    assert_close(ours(**inputs).logits, eager(**inputs).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_offsets_are_read_once_in_each_forward_pass(implementation, calls, use_cache):
    model, tokens = pair(implementation, "llama")[0], batch(["1" * 5])["input_ids"]
    positions = torch.empty(1, 5, dtype=torch.long)
    for values, offsets in ([0, 1, 0, 1, 2], [0, 2, 5]), ([0, 1, 2, 0, 1], [0, 3, 5]):
        model(tokens, position_ids=positions.copy_(torch.tensor(values)), use_cache=use_cache)
        assert calls[-1].layout.cu_seqlens_q is calls[-2].layout.cu_seqlens_q
        assert (calls[-1].layout.cu_seqlens_q.tolist(), calls[-1].layout.max_seqlen_q) == (offsets, 3)


def test_the_mask_overrules_a_layers_flags(implementation):
    ours, eager = pair(implementation, "mistral")
    for layer in ours.model.layers:
        layer.self_attn.is_causal = False
    assert_same_tokens(ours, eager, batch(MASKS["none"]))


def test_cross_attention_keeps_the_queries_that_the_source_mask_would_hide(implementation):
    layers = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    models = pair(implementation, "bart", transformers.AutoModel, decoder_attention_heads=4, init_std=0.3, **layers)
    inputs = {**batch(MASKS["right"]), "decoder_input_ids": batch(MASKS["none"])["input_ids"]}
    assert_close(*(model(**inputs).last_hidden_state for model in models), atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(VERSION_4, reason="its T5 takes no attention function")
def test_a_position_bias_has_its_gradient(implementation, calls):
    models = pair(implementation, "t5", transformers.AutoModel, d_kv=8, d_ff=8, num_layers=1, num_decoder_layers=1)
    inputs, gradients = {**batch(MASKS["right"]), "decoder_input_ids": batch(MASKS["none"])["input_ids"]}, []
    for model in models:
        model(**inputs).last_hidden_state[..., 0].sum().backward()
        gradients.append([p.grad for name, p in model.named_parameters() if "relative_attention_bias" in name])
    assert_close(*gradients, atol=1e-4, rtol=1e-3)
    assert [call.scores.attn_bias is not None for call in calls[:2]] == [True, True]


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_dense_mask_runs_on_our_kernels(implementation, calls, kind):
    tokens, mask = batch(["1" * 7])["input_ids"], torch.randn(1, 1, 7, 7)
    assert_close(*(model(tokens, mask).logits for model in pair(implementation, kind)), atol=1e-4, rtol=1e-4)
    assert len(calls) == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_the_cheap_mask(implementation, calls, reentrant):
    inputs, gradients = batch(MASKS["right"]), []
    for model in pair(implementation, "mistral"):
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        model(**inputs).logits[inputs["attention_mask"].bool()].square().mean().backward()
        gradients.append([p.grad for p in model.parameters()])
    assert_close(*gradients, atol=1e-4, rtol=1e-3)
    assert [call.mask.attn_mask for call in calls] == [None] * 4


def test_what_cannot_be_honoured_raises(implementation):
    attention, x = transformers.AttentionInterface()[implementation], torch.ones(2, 1, 3, 4)
    with pytest.raises(NotImplementedError, match=r'head_mask; use attn_implementation="eager"'):
        attention(None, x, x, x, None, head_mask=torch.ones(1))
    with pytest.raises(ValueError, match=r"attention_mask has shape \(1, 3\); it must have 2 rows"):
        attention(None, x, x, x, torch.tensor([[0, 1, 1]]))
    model, tokens = pair(implementation, "llama")[0], batch(["111"])["input_ids"]
    with pytest.raises(NotImplementedError, match="output_attentions"):
        model(tokens, output_attentions=True)
    with pytest.raises(ValueError, match=r"cu_seq_lens_q is \[0, 4\]"):
        model(tokens, cu_seq_lens_q=torch.tensor([0, 4]))


def test_an_old_version_is_refused_and_a_new_one_is_tried(monkeypatch):
    flash_attn_compat.register_transformers()
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.56.2")
    with pytest.raises(RuntimeError, match=r'4\.57 or later, not 4\.56\.2.*install\(\) and use "flash_attention_2"'):
        flash_attn_compat.register_transformers()
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "6.0.0")
    with pytest.warns(RuntimeWarning, match=r"tested with transformers up to .*, and this is 6\.0\.0"):
        flash_attn_compat.register_transformers()


def test_a_missing_private_name_is_reported(monkeypatch):
    monkeypatch.delattr(transformers.PreTrainedModel, "_check_and_adjust_attn_implementation")
    with pytest.raises(RuntimeError, match="which has no _check_and_adjust_attn_implementation"):
        flash_attn_compat.register_transformers()
