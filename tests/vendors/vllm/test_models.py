"""Tiny random models in vLLM's offline engine, with our kernels and with its own."""

import random

import pytest
import torch
import transformers
from vllm import SamplingParams, TokensPrompt

from tests.vendors.vllm.engines import SMOLLM, engine

SIZES = {"vocab_size": 128, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = SIZES | {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 512}
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=3, detokenize=False)
CHUNKED = {"max_num_batched_tokens": 96, "max_num_seqs": 4}  # so that prompts are cut, and share steps with decoding


def saved(folder, name, **options):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    kind(kind.config_class(initializer_range=0.15, **options)).save_pretrained(folder)
    return folder


def prompts():
    tokens = random.Random(0).choices(range(3, 128), k=400)
    spans = (0, 1), (1, 34), (40, 240), (40, 171), (300, 364), (40, 290)  # three share a prefix
    return [TokensPrompt(prompt_token_ids=tokens[first:end]) for first, end in spans]


def generated(llm, inputs=None):
    """The tokens and their log-probabilities."""
    answers = [result.outputs[0] for result in llm.generate(inputs or prompts(), GREEDY, use_tqdm=False)]
    logprobs = [[step[token].logprob for token, step in zip(x.token_ids, x.logprobs, strict=True)] for x in answers]
    return torch.tensor([x.token_ids for x in answers]), torch.tensor(logprobs)


def both(model, run=generated, **options):
    results = []
    for plugin in True, False:
        with engine(model, plugin, **options) as llm:
            results.append(run(llm))
    return results


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("llama"), "LlamaForCausalLM", **DECODER)


def test_mixed_batches_with_prefix_hits(llama):
    def twice(llm):
        first = generated(llm)
        assert llm.generate(prompts()[2], GREEDY, use_tqdm=False)[0].num_cached_tokens == 192
        return first, generated(llm)

    torch.testing.assert_close(*both(llama, twice, **CHUNKED), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (
            "Gemma2ForCausalLM",
            DECODER | {"sliding_window": 40, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
        ),
        ("BloomForCausalLM", SIZES),  # ALiBi
    ],
)
def test_decoders(tmp_path, name, options):
    torch.testing.assert_close(*both(saved(tmp_path, name, **options), **CHUNKED), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("BertModel", {}),
        ("ModernBertModel", {"local_attention": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}),
    ],
)
def test_encoders(tmp_path, name, options):
    def embedded(llm):
        return torch.tensor([result.outputs.embedding for result in llm.embed(prompts(), use_tqdm=False)])

    model = saved(tmp_path, name, **SIZES, intermediate_size=64, **options)
    options = {"runner": "pooling", "tokenizer": SMOLLM, "skip_tokenizer_init": False}  # pooling loads one regardless
    torch.testing.assert_close(*both(model, embedded, **options), atol=1e-4, rtol=0)


def test_a_cancelled_request_leaves_the_others_alone(llama):
    with engine(llama, True, enable_prefix_caching=False, **CHUNKED) as llm:
        alone = generated(llm, prompts()[1:2])[0][0].tolist()
        core, results = llm.llm_engine, []
        core.add_request("kept", prompts()[1], GREEDY)
        cancelled = core.add_request("cancelled", prompts()[2], GREEDY)
        core.step(), core.step()
        core.abort_request([cancelled], internal=True)
        core.add_request("next", prompts()[5], GREEDY)  # which takes over its pages
        while core.has_unfinished_requests():
            results += core.step()
    assert {result.request_id for result in results} == {"kept", "next"}
    assert [x.outputs[0].token_ids for x in results if x.request_id == "kept"][-1] == alone


def test_cross_attention(tmp_path):
    noise = torch.randn(2, 16000, generator=torch.Generator().manual_seed(0)).numpy()
    inputs = [{"prompt": "<|startoftranscript|>", "multi_modal_data": {"audio": (x, 16000)}} for x in noise]
    options = {"skip_tokenizer_init": False, "max_num_batched_tokens": 3000}
    results = both("openai/whisper-tiny", lambda llm: generated(llm, inputs), **options)
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)


def test_speculative_decoding(llama):
    drafts = {"method": "draft_model", "model": str(llama), "num_speculative_tokens": 3}
    torch.testing.assert_close(*both(llama, speculative_config=drafts), atol=1e-3, rtol=0)


def test_each_kernel_gets_a_compiled_graph_of_its_own(llama):
    """The second engine starts with the first one's graph on the disk."""
    with engine(llama, True) as llm:
        eager = generated(llm)
    for compiled in both(llama, enforce_eager=False, max_num_batched_tokens=448):
        torch.testing.assert_close(compiled, eager, atol=1e-3, rtol=0)
