"""Both ways into transformers. run.sh starts this under `python -m flash_attn_compat run`, once for each version."""

import subprocess
import sys
import textwrap

import pytest
import torch
import transformers
from torch.testing import assert_close

import flash_attn_compat
from tests.integrations.test_transformers import *  # noqa: F403 (the tests run again here, with the fixture below)
from tests.support.tiny_transformers import MASKS, VERSION_4, assert_same_tokens, batch, pair


@pytest.fixture(params=["flash_attention_2", "flash_attn_compat"])
def implementation(request):
    if request.param == "flash_attn_compat":
        flash_attn_compat.register_transformers()
    return request.param


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt_oss"])
def test_continuous_batching(implementation, calls, kind):
    ours, eager = pair(implementation, kind)
    prompts = [batch(["1" * length])["input_ids"][0].tolist() for length in (3, 13, 7)]
    got = generate_batch(ours, prompts)
    assert calls
    if VERSION_4 and kind != "llama":  # its paged cache loses keys once a window is full, on any attention
        eager.set_attn_implementation("eager_paged")
        assert got == generate_batch(eager, prompts)
        return
    for prompt, answer in zip(prompts, got, strict=True):
        chosen = eager(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].argmax(-1)
        assert len(answer) == 6
        assert answer == chosen.tolist()


def generate_batch(model, prompts):
    generation = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": -1, "pad_token_id": 0}
    cache = {"num_blocks": 32, "max_batch_tokens": 16}  # fewer tokens than the prompts hold, so one is split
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


def test_a_model_with_flash_attention_classes_of_its_own(calls):
    if VERSION_4:
        ours, eager = pair("flash_attention_2", "gptj", rotary_dim=4)
    else:  # heads of one channel, because its eager attention leaves the scores unscaled
        ours, eager = pair(
            "flash_attention_2", "gpt_neo", hidden_size=4, num_layers=2, attention_types=[[["global"], 2]]
        )
    inputs = batch(["1111111", "0001111"])
    real = inputs["attention_mask"].bool()
    assert_close(ours(**inputs).logits[real], eager(**inputs).logits[real], atol=1e-4, rtol=1e-4)
    assert len(calls) == 2


@pytest.mark.skipif(VERSION_4, reason="compiling is slow, and our code is the same")
def test_a_compiled_model():
    flash_attn_compat.register_transformers()
    ours, eager = pair("flash_attn_compat", "llama", num_hidden_layers=1)
    assert_same_tokens(torch.compile(ours, backend="eager"), eager, batch(MASKS["left"]))


@pytest.mark.skipif(VERSION_4, reason="it makes its masks from a tensor of positions, which must be read")
def test_an_exported_model_serves_other_lengths_and_masks():
    flash_attn_compat.register_transformers()
    ours, eager = pair("flash_attn_compat", "mistral", num_hidden_layers=1, use_cache=False)
    inputs = batch(["1111", "1111"])
    shapes = dict.fromkeys(inputs, dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC))
    exported = torch.export.export(ours, (), inputs, dynamic_shapes=shapes).module()
    for rows in MASKS.values():
        assert_same_tokens(exported, eager, batch(rows))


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
