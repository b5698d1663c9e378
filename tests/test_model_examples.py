"""The examples that run SmolLM2, cut short. The first run downloads it."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(Path(__file__).parents[1] / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_demo():
    # In a process of its own, because it registers with transformers.
    demo = Path(__file__).parents[1] / "examples" / "demo.py"
    command = sys.executable, demo, "--long-tokens=128", "--new-tokens=10", "--repeats=1"
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    for line in "backend: cpu", "Paris", "7421", "same tokens as PyTorch's attention: yes":
        assert line in printed
    assert printed.count(" ms") == 8


def test_serve_gives_generate_s_tokens(example):
    # Two requests fill the pages, so the third joins the second, on the pages that the first gives back.
    prompts = "What is the capital of France?", "Explain why the sky is blue.", "Name three planets."
    printed = example("serve.py", *prompts, "--check", "--max-new-tokens=10", "--pages=21", "--page-size=5")
    assert "The capital of France is Paris.\n" in printed
    assert "all 3 replies equal generate's" in printed
    assert float(re.search(r"([\d.]+) tokens per second", printed)[1]) > 0


def test_finetune_s_loss_falls_and_follows_stock_attention(example):
    printed = example("finetune.py", "--steps=3", "--texts=2")
    steps = re.findall(r"loss ([\d.]+), stock attention ([\d.]+)", printed)
    ours, stock = ([float(loss) for loss in losses] for losses in zip(*steps, strict=True))
    assert ours[0] > ours[1] > ours[2]
    assert ours == pytest.approx(stock, abs=1e-3)
