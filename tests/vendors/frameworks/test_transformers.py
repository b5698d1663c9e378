"""Both ways into transformers. run.sh starts this under `python -m flash_attn_compat run`, once for each version."""

import subprocess
import sys
import textwrap

import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.support.tiny_transformers import MASKS, VERSION_4, assert_same_tokens, batch, generated_logits, pair


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt_oss"])
def test_continuous_batching(implementation, calls, kind):
    ours, eager = pair(implementation, kind)
    prompts = [batch(["1" * length])["input_ids"][0].tolist() for length in (3, 13, 7)]
    got = generate_batch(ours, prompts)
    if not VERSION_4 or kind == "llama":
        assert all(call.layout.block_table is not None for call in calls[-2:]), "decoding reads the pages in place"
    for prompt, answer in zip(prompts, got, strict=True):
        chosen = eager(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].argmax(-1)
        assert len(answer) == 6
        assert answer == chosen.tolist()


@pytest.mark.skipif(VERSION_4, reason="it has no block table")
def test_continuous_batching_with_the_block_table_of_a_gpu(implementation, calls, monkeypatch):
    from transformers.generation.continuous_batching import initialization

    monkeypatch.setattr(initialization, "ensure_block_table_is_available", lambda *args: None)
    test_continuous_batching(implementation, calls, "llama")
    assert calls[-1].layout.from_cache


def generate_batch(model, prompts):
    generation = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": -1, "pad_token_id": 0}
    cache = {"num_blocks": 32, "max_batch_tokens": 16}  # fewer tokens than the prompts hold, so one is split
    cache["block_size" if VERSION_4 else "page_size"] = 4
    if VERSION_4:
        configs = [transformers.GenerationConfig(**generation, **cache)]
    else:
        configs = [transformers.GenerationConfig(**generation), transformers.ContinuousBatchingConfig(**cache)]
    results = model.generate_batch(prompts, *configs, progress_bar=False)
    answers = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    return [answers[tuple(prompt)] for prompt in prompts]


def test_qwen_vision_tower(implementation, calls):
    from transformers.models.qwen2_5_vl.configuration_qwen2_5_vl import Qwen2_5_VLVisionConfig
    from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel as Tower

    sizes = {"depth": 2, "hidden_size": 32, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    windows = {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [1], "initializer_range": 0.3}
    grids, outputs = torch.tensor([[1, 6, 10], [2, 4, 4]]), []
    for name in implementation, "eager":
        torch.manual_seed(0)
        tower = Tower._from_config(Qwen2_5_VLVisionConfig(**sizes, **windows), attn_implementation=name).eval()
        out = tower(torch.randn(int(grids.prod(1).sum()), 24), grids)
        outputs.append(out if VERSION_4 else out.pooler_output)
    assert_close(*outputs, atol=1e-4, rtol=1e-4)
    # Under a name that it does not know, transformers 4 makes a call for each window.
    assert len(calls) == (11 if VERSION_4 and implementation == "flash_attn_compat" else 2)


def test_a_library_that_patches_the_flash_path_gets_flash_attentions_mask(monkeypatch):
    from transformers.integrations import flash_attention

    masks, forward = [], flash_attention._flash_attention_forward

    def patched(q, k, v, mask, *args, **kwargs):
        masks.append(mask)
        return forward(q, k, v, mask, *args, **kwargs)

    monkeypatch.setattr(flash_attention, "_flash_attention_forward", patched)
    models = pair("flash_attention_2", "mistral", num_hidden_layers=1)
    for rows in MASKS["none"], MASKS["left"]:
        assert_same_tokens(*models, batch(rows))
    assert masks[0] is None
    assert masks[1].equal(batch(MASKS["left"])["attention_mask"].bool())


@pytest.mark.skipif(VERSION_4, reason="compiling is slow, and our code is the same")
def test_a_compiled_model(implementation):
    ours, eager = pair(implementation, "gemma2")
    assert_same_tokens(torch.compile(ours, backend="eager", fullgraph=True), eager, batch(MASKS["left"]))


@pytest.mark.skipif(VERSION_4, reason="compiling is slow, and our code is the same")
def test_compiled_decoding_with_a_static_cache():
    ours, eager = pair("flash_attn_compat", "llama", num_hidden_layers=1)
    ours.forward, inputs = torch.compile(ours.forward, backend="eager"), batch(MASKS["left"])
    got = generated_logits(ours, inputs, cache_implementation="static")
    assert_close(got, generated_logits(eager, inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(VERSION_4, reason="it makes its masks from a tensor of positions, which must be read")
@pytest.mark.parametrize("name", ["attention_mask", "position_ids"])
def test_an_exported_model_serves_other_lengths_masks_and_packings(name):
    ours, eager = pair("flash_attn_compat", "mistral", num_hidden_layers=1, use_cache=False)

    def inputs(rows):
        tokens, mask = batch(rows).values()
        return {"input_ids": tokens, name: mask if name == "attention_mask" else torch.arange(len(mask[0])) * mask}

    shapes = dict.fromkeys(["input_ids", name], dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC))
    exported = torch.export.export(ours, (), inputs(["1111", "1111"]), dynamic_shapes=shapes).module()
    for rows in MASKS.values():
        real = batch(rows)["attention_mask"].bool()
        assert_close(exported(**inputs(rows)).logits[real], eager(**inputs(rows)).logits[real], atol=1e-4, rtol=1e-4)


def test_install_after_transformers_has_looked_for_flash_attn(monkeypatch):
    monkeypatch.delenv("FLASH_ATTN_COMPAT_INSTALL")
    program = """
        import warnings, torch, flash_attn_compat
        from transformers import LlamaConfig, LlamaForCausalLM
        from transformers.utils import is_flash_attn_2_available
        assert not is_flash_attn_2_available()
        model = LlamaForCausalLM(LlamaConfig(vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1))
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            flash_attn_compat.install()
        assert is_flash_attn_2_available()
        inputs = torch.tensor([[1, 2, 3]]), torch.tensor([[0, 1, 1]])
        before = model(*inputs).logits[:, 1:]
        model.set_attn_implementation("flash_attention_2")
        torch.testing.assert_close(model(*inputs).logits[:, 1:], before)
        assert flash_attn_compat.explain(model, *inputs).backend
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True)


@pytest.mark.skipif(VERSION_4, reason="its server has no list of names")
def test_serve_takes_our_name():
    from transformers.cli.serving.model_manager import ModelLoader

    assert ModelLoader(attn_implementation="flash_attn_compat").attn_implementation == "flash_attn_compat"
    with pytest.raises(ValueError, match="Unsupported attention implementation"):
        ModelLoader(attn_implementation="other")
