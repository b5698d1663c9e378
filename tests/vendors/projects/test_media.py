"""Video, audio and weather models. run.sh starts this under `python -m flash_attn_compat run`."""

from unittest import mock

import torch

from .harness import assert_same, load, padding_mask, twins


def without(module, function, **flags):
    """`function`, run as the module would run it had it not found flash-attn."""
    return mock.patch.multiple(module, **flags)(function)


def test_diffsynth_wan_block():
    wan = load("diffsynth.models.wan_video_dit", unused="diffsynth.core", parents=False)
    block = wan.DiTBlock(has_image_input=False, dim=32, num_heads=2, ffn_dim=16)
    inputs = (
        torch.randn(2, 9, 32),
        torch.randn(2, 5, 32),
        torch.randn(2, 6, 32),
        wan.precompute_freqs_cis(16, 9)[:, None],
    )
    eager = without(wan, lambda: block(*inputs), FLASH_ATTN_3_AVAILABLE=False, FLASH_ATTN_2_AVAILABLE=False)
    assert_same(lambda: block(*inputs), eager)
    assert_same(without(wan, lambda: block(*inputs), FLASH_ATTN_3_AVAILABLE=False), eager)


def test_diffsynth_chooses_flash_attention_4():
    core = load("diffsynth.core.attention.attention", parents=False)
    assert core.ATTENTION_IMPLEMENTATION == "flash_attention_4"
    qkv = torch.randn(3, 2, 4, 9, 16)
    assert_same(
        lambda: core.attention_forward(*qkv, is_causal=True),
        lambda: core.attention_forward(*qkv, is_causal=True, compatibility_mode=True),
    )


def test_stable_audio_transformer():
    audio = load("stable_audio_tools.models.transformer", unused="torchaudio", parents=False)
    model = audio.ContinuousTransformer(32, 2, dim_heads=32, cross_attend=True, zero_init_branch_outputs=False).eval()
    x, context = torch.randn(2, 9, 32), torch.randn(2, 5, 32)
    eager = without(audio, lambda: model(x, context=context), flash_attn_func=None)
    assert_same(lambda: model(x, context=context), eager, tolerance=torch.finfo(torch.float16).eps)  # it casts to that


def test_f5_tts_block():
    f5 = load("f5_tts.model.modules", unused="torchaudio librosa x_transformers jieba rjieba pypinyin", parents=False)
    flash, eager = twins(lambda name: f5.DiTBlock(32, 2, 16, attn_backend=name), "flash_attn", "torch")
    x, time, mask = torch.randn(2, 9, 32), torch.randn(2, 32), padding_mask(9, 4)
    assert_same(lambda: flash(x, time, mask), lambda: eager(x, time, mask))


def test_qwen_tts_encoder_attention():
    """The clips are equally long, because its eager attention does not mask its padding."""
    whisper = load("qwen_tts.core.tokenizer_25hz.vq.whisper_encoder", parents=False)
    layer, x, offsets = (
        whisper.MultiHeadAttention(32, 2).half(),
        torch.randn(8, 32).half(),
        torch.tensor([0, 4, 8]).int(),
    )
    eager = without(whisper, lambda: layer(x, offsets), flash_attn_varlen_func=None)
    assert_same(lambda: layer(x, offsets), eager, tolerance=torch.finfo(torch.float16).eps)


def test_anemoi_keeps_its_window_and_its_softcap():
    anemoi = load("anemoi.models.layers.attention", unused="torch_geometric anemoi.utils", parents=False)
    x, shards = torch.randn(18, 32), anemoi.GraphShardInfo()

    def build(name, **options):
        return anemoi.MultiHeadSelfAttention(2, 32, torch.nn, window_size=2, attention_implementation=name, **options)

    flash, eager = twins(build, "flash_attention", "scaled_dot_product_attention")
    flash.softcap = 0.0
    assert_same(lambda: flash(x, shards, 2), lambda: eager(x, shards, 2))
    flash.softcap = 0.5
    assert not torch.allclose(flash(x, shards, 2), eager(x, shards, 2), atol=0.01)
