"""Trained models and the libraries on top of transformers, against eager attention. The weights are downloaded."""

import pytest
import torch
import transformers
from torch.testing import assert_close

import flash_attn_compat
from tests.integrations.transformers.test_hybrid import SETTINGS as HYBRID
from tests.support.tiny_transformers import pair

OURS, SMOL = "flash_attn_compat", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["Paris is the capital of", "Translate to German: the old house by the river is wonderful in the spring.", "Hi"]
pytestmark = pytest.mark.usefixtures("served")


@pytest.fixture
def served(calls):
    flash_attn_compat.register_transformers()
    yield
    assert calls


def each(load):
    return [load(attn_implementation=name, dtype=torch.float32) for name in (OURS, "eager")]


@pytest.mark.parametrize(
    ("name", "kind"),
    [(SMOL, "CausalLM"), ("google/flan-t5-small", "Seq2SeqLM"), ("openai/whisper-tiny", "SpeechSeq2Seq")],
)
def test_generation(name, kind):
    if kind == "SpeechSeq2Seq":
        inputs = {"input_features": torch.randn(1, 80, 3000), "force_unique_generate_call": True}
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    models = each(lambda **how: getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name, **how))
    assert_close(*(model.generate(**inputs, **options).logits for model in models), atol=2e-3, rtol=1e-3)


def test_pipeline():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    pipelines = each(lambda **how: transformers.pipeline("text-classification", name, model_kwargs=how))
    assert_close(*([x["score"] for x in classify(TEXTS, batch_size=3)] for classify in pipelines), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "answerdotai/ModernBERT-base"])
def test_sentence_transformers_unpads(name, calls):
    from sentence_transformers import SentenceTransformer

    texts = [*TEXTS, TEXTS[1] * 6]  # longer than ModernBERT's window
    models = each(lambda **how: SentenceTransformer(name, model_kwargs=how))
    assert_close(*(model.encode(texts, convert_to_tensor=True) for model in models), atol=1e-3, rtol=1e-3)
    assert all(len(call.layout.cu_seqlens_q) == 5 for call in calls)


def test_cross_encoder():
    from sentence_transformers import CrossEncoder

    models = each(lambda **how: CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", model_kwargs=how))
    assert_close(*(model.predict([("France", text) for text in TEXTS]) for model in models), atol=1e-3, rtol=1e-3)


def test_trl_packs_a_hybrid_model_under_lora(tmp_path):
    """A packed batch has the loss and the gradient of the same samples in a padded one."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    tokenizer, logs = transformers.AutoTokenizer.from_pretrained(SMOL), []
    models = pair(OURS, "qwen3_next", **HYBRID, vocab_size=len(tokenizer))
    for model, packing in zip(models, (True, False), strict=True):
        torch.manual_seed(0)
        settings = SFTConfig(tmp_path, packing=packing, max_steps=1, logging_steps=1, use_cpu=True, bf16=False)
        lora = LoraConfig(target_modules=["in_proj_qkvz", "q_proj"])
        data = Dataset.from_dict({"text": TEXTS})
        trainer = SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer, peft_config=lora)
        trainer.train()
        logs.append([trainer.state.log_history[0][name] for name in ("loss", "grad_norm")])
    assert_close(*logs, atol=0, rtol=1e-3)
