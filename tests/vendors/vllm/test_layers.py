"""vLLM's attention layer on our backend and on its own, for what no tiny model asks of it."""

import logging
from types import SimpleNamespace

import pytest
import torch
import transformers
from vllm.config import CacheConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.attention.selector import AttentionSelectorConfig

from flash_attn_compat._integrations.vllm import selection
from flash_attn_compat._integrations.vllm.backend import Backend

HEADS, HEADS_K, HEAD_DIM, PAGE = 6, 2, 64, 32
TABLE = torch.tensor([[7, 2, 9, 4], [1, 8, 3, 0], [5, 6, 0, 0]], dtype=torch.int32)
STEPS = [(70, 1, 33), (1, 1, 1), (40, 80, 3)]  # the new tokens of each sequence
SINKS, SLOPES = torch.linspace(-1, 3, HEADS), [0.5**head for head in range(HEADS)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    return str(folder)


def batches(causal, padding):
    lengths = torch.zeros(3, dtype=torch.int32)
    for counts in STEPS:
        before, lengths = lengths.tolist(), lengths + torch.tensor(counts, dtype=torch.int32)
        offsets = torch.tensor([0, *counts]).cumsum(0, dtype=torch.int32)
        places = [(row, before[row] + n) for row, count in enumerate(counts) for n in range(count)]
        slots = [int(TABLE[row, place // PAGE]) * PAGE + place % PAGE for row, place in places] + [-1] * padding
        yield CommonAttentionMetadata(
            offsets,
            offsets,
            lengths,
            3,
            sum(counts),
            max(counts),
            int(lengths.max()),
            TABLE,
            torch.tensor(slots),
            causal,
        )


def outputs(backend, model, dtype=torch.float32, cache_dtype="auto", causal=True, padding=0, shared=False, **options):
    """Of two layers, over STEPS."""
    config = VllmConfig(
        ModelConfig(model, dtype=dtype, skip_tokenizer_init=True, enforce_eager=True),
        CacheConfig(block_size=PAGE, cache_dtype=cache_dtype),
    )
    names, found = ["layers.0.attn", "layers.1.attn"], []
    torch.manual_seed(0)
    with set_current_vllm_config(config), set_default_torch_dtype(dtype), torch.inference_mode():
        options |= {"cache_config": config.cache_config, "attn_backend": backend}
        scales = dict(zip(names, (0.125, 0.1), strict=True))
        layers = [Attention(HEADS, HEAD_DIM, scales[name], HEADS_K, prefix=name, **options) for name in names]
        for index, layer in enumerate(layers):
            layer.kv_cache = torch.zeros(10, HEADS_K, PAGE, 2 * HEAD_DIM, dtype=layer.kv_cache_torch_dtype)
            layer._k_scale_float, layer._v_scale_float = 0.5 / (1 + index), 0.125
        if shared:
            layers[1].kv_cache, layers[1].kv_sharing_target_layer_name = layers[0].kv_cache, names[0]
        builder = backend.get_builder_cls()(layers[0].get_kv_cache_spec(config), names, config, torch.device("cpu"))
        for batch in batches(causal, padding):
            metadata, slots = builder.build(0, batch), batch.slot_mapping
            with set_forward_context(dict.fromkeys(names, metadata), config, slot_mapping=dict.fromkeys(names, slots)):
                for layer in layers:
                    qkv = torch.randn(len(slots), (HEADS + 2 * HEADS_K) * HEAD_DIM)
                    qkv = qkv.to(torch.float8_e4m3fn).to(dtype)  # so that no cache has to round
                    out = layer(*qkv.split([HEADS * HEAD_DIM, HEADS_K * HEAD_DIM, HEADS_K * HEAD_DIM], -1))
                    found.append(out[: batch.num_actual_tokens])
    return torch.cat(found)


FLAGS = torch.tensor([1, 0, 1], dtype=torch.int32)
CASES = {
    "bf16": ({"dtype": torch.bfloat16}, 2e-2),
    "fp16": ({"dtype": torch.float16}, 2e-3),
    "sinks": ({"sinks": SINKS, "per_layer_sliding_window": 20}, 1e-4),
    "alibi and softcap": ({"alibi_slopes": SLOPES, "logits_soft_cap": 1.5}, 1e-4),
    "padding": ({"padding": 3}, 1e-4),
    "a shared cache": ({"shared": True}, 1e-4),
    "not causal": ({"causal": False}, 1e-4),
    "not causal, in a window": ({"causal": False, "per_layer_sliding_window": 20}, 1e-4),
    "causal by sequence": ({"causal": FLAGS}, 1e-4),
    "causal by sequence, in a window": ({"causal": FLAGS, "per_layer_sliding_window": 20}, 1e-4),
    "fp8": ({"cache_dtype": "fp8", "dtype": torch.bfloat16}, 2e-2),
    "fp8 with padding": ({"cache_dtype": "fp8", "dtype": torch.bfloat16, "padding": 3}, 2e-2),
}


@pytest.mark.parametrize(("options", "tolerance"), CASES.values(), ids=CASES)
def test_layers_agree(model, options, tolerance):
    if "cache_dtype" in options and not torch.cpu._is_avx512_supported():
        pytest.skip("vLLM's own kernel needs AVX-512 for fp8")
    ours, theirs = (outputs(backend, model, **options) for backend in (Backend, cpu_attn.CPUAttentionBackend))
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


def chosen(caplog, **options):
    """The backend's module, and what the log says."""
    selection._say.cache_clear()
    layer = AttentionSelectorConfig(64, torch.float32, "auto", PAGE)._replace(**options)
    with caplog.at_level(logging.INFO, "vllm"):
        path = current_platform.get_attn_backend_cls(None, attn_selector_config=layer)
    return path.partition(".")[0], caplog.text


@pytest.mark.parametrize(
    ("options", "package", "words"),
    [
        ({}, "flash_attn_compat", "serving attention"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "vllm", "a cache of fp8_e5m2"),
        ({"use_kv_connector": True}, "vllm", "KV connector"),
        ({"use_mla": True}, "vllm", "MLA"),
    ],
)
def test_the_log_says_who_serves(caplog, options, package, words):
    found, log = chosen(caplog, **options)
    assert found == package and words in log


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("CPUAttentionMetadata", lambda tree_mask: None, "tree_mask"),
        ("CPUAttentionBackend", SimpleNamespace, "layouts"),
    ],
)
def test_a_release_that_does_not_fit_keeps_its_kernel(caplog, monkeypatch, name, value, words):
    monkeypatch.setattr(cpu_attn, name, value)
    package, log = chosen(caplog)
    assert package == "vllm" and "does not fit" in log and words in log
