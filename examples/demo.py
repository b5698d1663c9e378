"""Generate with a real model on flash_attn_compat and on PyTorch's attention, then compare the tokens and the times."""

import argparse
import sys
import time
from statistics import median
from typing import NamedTuple

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, BatchEncoding

import flash_attn_compat

OURS, STOCK = "flash_attn_compat", "sdpa"
QUESTIONS = [
    "What is the capital of France?",
    "Write a Python function that adds two numbers.",
    "In two sentences, and in words that a child would understand, explain why the sky is blue.",
    "Name three planets.",
]


class Run(NamedTuple):
    tokens: list[list[int]]
    prefill: float  # seconds to the first token
    decode: float  # seconds for each later step


def main() -> int:
    options = parse_options()
    flash_attn_compat.register_transformers()
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
        model = AutoModelForCausalLM.from_pretrained(options.model, attn_implementation=OURS, dtype=options.dtype)
    except OSError as error:
        sys.exit(f"Could not load {options.model}. The first run downloads it; --model also takes a folder.\n{error}")
    model.to(options.device)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    batch = encode(tokenizer, QUESTIONS).to(model.device)
    long = encode(tokenizer, [long_question(tokenizer, options.long_tokens)]).to(model.device)
    with torch.no_grad():
        backend = flash_attn_compat.explain(model, **batch).backend
    print(f"model:   {options.model}, {options.dtype}, on {model.device} with {torch.get_num_threads()} threads")
    print(f"backend: {backend}")

    workloads = {
        f"{len(QUESTIONS)} prompts, padded to {batch.input_ids.shape[1]} tokens": (batch, QUESTIONS),
        f"1 prompt of {long.input_ids.shape[1]} tokens": (long, ["(a long log) What is the door code?"]),
    }
    results = {}
    for title, (inputs, questions) in workloads.items():
        runs = results[title] = compare(model, inputs, options, title)
        print(f"\n{title}")
        for question, answer in zip(questions, runs[OURS][0].tokens, strict=True):
            print(f"  > {question}\n    {' '.join(tokenizer.decode(answer, skip_special_tokens=True).split())}")

    same = all(runs[OURS][0].tokens == runs[STOCK][0].tokens for runs in results.values())
    print(f"\nsame tokens as PyTorch's attention: {'yes' if same else 'no'}")
    if not same and options.dtype != "float32":
        print("(in half precision, rounding can tip a close choice between two tokens)")
    print_times(results, options.repeats)
    return int(not same and options.dtype == "float32")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model's name or folder")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"], help="of the weights")
    parser.add_argument("--device", default="cpu", help="where the model runs")
    parser.add_argument("--new-tokens", type=int, default=32, help="the most to generate for each prompt")
    parser.add_argument("--long-tokens", type=int, default=4096, help="about how long the long prompt is")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs on each attention")
    options = parser.parse_args()
    for name, least in ("new_tokens", 2), ("long_tokens", 1), ("repeats", 1):
        if getattr(options, name) < least:
            parser.error(f"--{name.replace('_', '-')} is {getattr(options, name)}; it must be at least {least}")
    return options


def encode(tokenizer, questions: list[str]) -> BatchEncoding:
    chats = [[{"role": "user", "content": question}] for question in questions]
    return tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )


def long_question(tokenizer, tokens: int) -> str:
    """A log whose one useful line is the first, so that the answer has to attend across all of it."""
    lines, length = ["The door code is 7421."], 0
    while length < tokens:
        lines.append(f"On day {len(lines)} the weather was calm and the ship sailed on.")
        length += len(tokenizer.tokenize(lines[-1] + "\n"))
    return "\n".join([*lines, "What is the door code?"])


def compare(model, inputs: BatchEncoding, options: argparse.Namespace, title: str) -> dict[str, list[Run]]:
    """The two take turns, so that a busy moment on the machine is shared between them."""
    runs = {OURS: [], STOCK: []}
    for name in tqdm([OURS, STOCK] * options.repeats, desc=title, leave=False, disable=None):
        model.set_attn_implementation(name)
        if not runs[name]:  # a warm-up, which is not timed
            generate(model, {key: value[:, -32:] for key, value in inputs.items()}, 2)
        runs[name].append(generate(model, inputs, options.new_tokens))
    return runs


def generate(model, inputs, new_tokens: int) -> Run:
    times = [time.perf_counter()]

    def clock(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores[0, 0].item()  # waits for an accelerator
        times.append(time.perf_counter())
        return scores

    out = model.generate(
        **inputs, min_new_tokens=2, max_new_tokens=new_tokens, do_sample=False, logits_processor=[clock]
    )
    prefill, *steps = torch.tensor(times, dtype=torch.float64).diff().tolist()
    return Run(out[:, inputs["input_ids"].shape[1] :].tolist(), prefill, median(steps))


def print_times(results: dict[str, dict[str, list[Run]]], repeats: int) -> None:
    print(f"\n{f'whole model, median of {repeats}':<52}{'PyTorch':>12}{'ours':>12}{'speed':>8}")
    for title, runs in results.items():
        for phase, label in ("prefill", "first token"), ("decode", "each later token"):
            stock, ours = (1e3 * median(getattr(run, phase) for run in runs[name]) for name in (STOCK, OURS))
            print(f"{f'{title}: {label}':<52}{stock:>9.1f} ms{ours:>9.1f} ms{stock / ours:>7.2f}x")


if __name__ == "__main__":
    sys.exit(main())
