"""Language and protein models, and their trainers. run.sh starts this under `python -m flash_attn_compat run`."""

import pytest
import torch
import transformers
from torch.testing import assert_close

from flash_attn_compat.ops.triton import cross_entropy
from tests.support.tiny_transformers import MASKS, batch, pair

from .harness import assert_same, load, padding_mask, twins


@pytest.mark.parametrize("interpolated", [False, True])
def test_stripedhyena_with_and_without_its_cache(interpolated):
    model, dotdict = load("stripedhyena.model").StripedHyena, load("stripedhyena.utils").dotdict
    config = {
        "vocab_size": 32, "hidden_size": 32, "num_filters": 32, "inner_mlp_size": 48, "num_attention_heads": 4,
        "num_layers": 2, "attn_layer_idxs": [1], "hyena_layer_idxs": [0], "proj_groups": 2, "state_size": 2,
        "short_filter_length": 3, "short_filter_bias": True, "eps": 1e-6, "tie_embeddings": True, "max_seqlen": 16,
        "use_flashfft": False, "model_parallel_size": 1, "prefill_style": "fft",
        "use_interpolated_rotary_pos_emb": interpolated, "rotary_emb_scaling_factor": 4,
        **dict.fromkeys(["params_dtype", "attn_block_dtype", "mlp_dtype", "hyena_block_dtype"], torch.float32),
    }  # fmt: skip
    flash, eager = twins(lambda flash: model(dotdict(config, use_flash_attn=flash)), True, False)
    tokens = torch.randint(32, (1, 9))
    assert_same(lambda: flash(tokens)[0], lambda: eager(tokens)[0])

    block, x, cache = flash.blocks[1], torch.randn(1, 9, 32), flash.initialize_inference_params()["mha"]
    with torch.inference_mode():
        block(x[:, :8], cache)
        cache.seqlen_offset = 8
        assert_close(block(x[:, 8:], cache)[0], eager.blocks[1](x)[0][:, 8:], atol=1e-4, rtol=1e-4)


def test_openrlhf_packs_samples():
    actor = load("openrlhf.models.actor", unused="deepspeed peft", parents=False).Actor
    flash, eager = map(actor, pair("flash_attention_2", "llama", use_cache=False))
    flash.packing_samples, eager.packing_samples = True, False
    tokens, mask = batch(["1111111", "0011111", "1111000"]).values()
    actions = mask[:, 1:] * mask[:, :-1]
    assert_same(lambda: flash(tokens, actions, mask), lambda: eager(tokens, actions, mask))

    gradients = []
    for model in flash, eager:
        model(tokens, actions, mask).sum().backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_verl_removes_padding_and_takes_our_loss():
    verl = load("verl.utils.torch_functional", unused="tensordict", parents=False)
    assert verl.cross_entropy_loss is cross_entropy.cross_entropy_loss
    tokens, mask = batch(MASKS["left"][:2]).values()
    logits = torch.randn(*tokens.shape, 64, requires_grad=True)
    ours = verl.log_probs_from_logits_response_rmpad(tokens, mask, logits[mask.bool()], response_length=5)
    theirs = verl.logprobs_from_logits_v2(logits[:, -6:-1], tokens[:, -5:])
    assert_close(*((x, torch.autograd.grad(x.square().sum(), logits)) for x in (ours, theirs)))


@pytest.mark.parametrize("backend", ["flash_2", "flash_3", "flash_4"])
def test_olmo_core_masks_documents(backend):
    """Its models ask for CUDA before they take one of these backends."""
    olmo = load("olmo_core.nn.attention", unused="cached_path bettermap pandas requests importlib_resources")
    flash, eager = (
        olmo.AttentionBackendName(name).build(head_dim=8, n_heads=4, n_kv_heads=2) for name in (backend, "torch")
    )
    qkv = torch.randn(1, 12, 4, 8), *torch.randn(2, 1, 12, 2, 8)
    documents = list(zip(*(x.split([5, 7], 1) for x in qkv), strict=True))
    assert_same(
        lambda: flash(qkv, cu_doc_lens=torch.tensor([0, 5, 12]).int(), max_doc_len=7).view(1, 12, 4, 8),
        lambda: torch.cat([eager(document) for document in documents], 1),
    )


def test_esm_c_removes_padding():
    unused = """
        cloudpathlib zstd esm.tokenization esm.sdk.forge esm.utils.decoding esm.utils.encoding
        esm.utils.structure.protein_chain esm.utils.structure.protein_complex
    """
    esmc = load("esm.models.esmc", unused, parents=False)
    flash, eager = twins(lambda flash: esmc.ESMC(32, 4, 2, tokenizer=None, use_flash_attn=flash), True, False)
    tokens, mask = torch.randint(64, (2, 9)), padding_mask(9, 4)
    assert_same(*(lambda model=model: model(tokens, mask).sequence_logits[mask] for model in (flash, eager)))


def test_nanotron_takes_our_norms():
    norms = load("nanotron.nn.layer_norm", parents=False)
    x, residual = torch.randn(2, 3, 5, 16)
    for theirs, plain in (
        (norms.TritonLayerNorm(16), torch.nn.LayerNorm(16)),
        (norms.TritonRMSNorm(16), torch.nn.RMSNorm(16, 1e-5)),
    ):
        assert_close(theirs(x, residual, prenorm=True), (plain(x + residual), x + residual))


def test_sentence_transformers_flattens_its_batch(tmp_path):
    library = load("sentence_transformers", unused="sklearn scipy")
    words = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcde"])}
    transformers.BertTokenizer(words).save_pretrained(tmp_path)
    pair("eager", "modernbert", transformers.AutoModel, local_attention=4)[0].save_pretrained(tmp_path)
    flash, eager = (
        library.SentenceTransformer(str(tmp_path), model_kwargs={"attn_implementation": name})
        for name in ("flash_attention_2", "eager")
    )
    texts = ["a b c d e a b", "c", "e d d"]
    assert "cu_seq_lens_q" in flash.preprocess(texts)
    assert_same(lambda: flash.encode(texts), lambda: eager.encode(texts))


def test_yunchang_ring_of_one(tmp_path):
    yunchang = load("yunchang")
    qkv = torch.randn(3, 2, 8, 4, 16)
    sdpa = torch.nn.functional.scaled_dot_product_attention(*qkv.transpose(2, 3), is_causal=True).transpose(1, 2)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert_same(lambda: yunchang.ring_flash_attn_func(*qkv, causal=True), lambda: sdpa)
    finally:
        torch.distributed.destroy_process_group()
