"""TRL's own command line, on a tiny Llama with flash attention."""

import json
import shutil
import sysconfig

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from tests.support.programs import python, write

WORDS = ["<end>", "a", "b", "c", "d", "e", "f", "g"]
TEXTS = ["a b c d e", "f g a", "c c d e f g", "b a"]


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>").save_pretrained("model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), **sizes, eos_token_id=0)).save_pretrained("model")

    def run(command, column, *options):
        """The record of each step, and the trained model."""
        write(tmp_path, "data/train.jsonl", "\n".join(json.dumps({column: text}) for text in TEXTS))
        common = """
            --model_name_or_path model --dataset_name data --output_dir out --attn_implementation flash_attention_2
            --max_steps 8 --save_steps 8 --logging_steps 1 --learning_rate 0.01 --report_to none
        """
        result = python(shutil.which("trl", path=sysconfig.get_path("scripts")), command, *common.split(), *options)
        assert result.returncode == 0, result.stdout + result.stderr
        return json.loads((tmp_path / "out/checkpoint-8/trainer_state.json").read_text())["log_history"]

    return run


def test_sft(train):
    steps = train("sft", "text", "--padding_free", "--max_length", "none")
    assert steps[-1]["loss"] < steps[0]["loss"] / 2


def test_grpo(train, tmp_path):
    write(tmp_path, "rewards.py", "def count(completions, **_): return [float(c.count('g')) for c in completions]")
    steps = train("grpo", "prompt", "--reward_funcs", "rewards.count", "--max_completion_length", "6")
    assert steps[-1]["reward"] > 2 * steps[0]["reward"]
