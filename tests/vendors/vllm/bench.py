"""Times vLLM with the plugin and without it. Two engines in one process take turns, and the medians are compared.

.venvs/vllm/bin/python -m tests.vendors.vllm.bench [--eager] [--embed MODEL] [WORKLOAD ...]
"""

import argparse
import random
from statistics import median
from time import perf_counter

from tests.vendors.vllm.engines import SMOLLM, start

# isort: split
from vllm import SamplingParams, TokensPrompt

WORKLOADS = ["prefill:1x512", "prefill:1x2048", "decode:1x128", "decode:1x2048", "decode:8x1024", "shared:8x1024"]


def prompts(count, length, shared=0):
    prefix = random.choices(range(1000, 20000), k=shared)
    return [
        TokensPrompt(prompt_token_ids=prefix + random.choices(range(1000, 20000), k=length - shared))
        for _ in range(count)
    ]


def prefill(llm, count, length):
    while True:
        yield llm.generate(prompts(count, length), SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)


def embed(llm, count, length):
    while True:
        yield llm.embed(prompts(count, length), use_tqdm=False)


def decode(llm, count, length, shared=0):
    core, endless = llm.llm_engine, SamplingParams(temperature=0, max_tokens=1000, ignore_eos=True)
    names = [core.add_request(str(n), prompt, endless) for n, prompt in enumerate(prompts(count, length, shared))]
    while len(core.step()) < count:
        pass
    try:
        while True:
            yield core.step()
    finally:
        core.abort_request(names, internal=True)


def shared(llm, count, length):
    """Decoding, where all but the last 128 tokens of the prompts are the same."""
    return decode(llm, count, length, length - 128)


def share_weights(first, second):
    """Where its weights happen to lie in memory changes an engine's speed by several percent."""
    modules = (llm.llm_engine.model_executor.driver_worker.get_model().modules() for llm in (first, second))
    for one, other in zip(*modules, strict=True):
        if hasattr(one, "cpu_linear"):
            other.cpu_linear = one.cpu_linear


def compare(engines, workload):
    kind, shape = workload.split(":")
    runs = [globals()[kind](llm, *map(int, shape.split("x"))) for llm in engines]
    times = [], []
    for _ in range({"prefill": 8, "embed": 16}.get(kind, 41)):
        for run, taken in random.sample(list(zip(runs, times, strict=True)), 2):
            began = perf_counter()
            next(run)
            taken.append(1000 * (perf_counter() - began))
    for run in runs:
        run.close()
    ours, theirs = (median(taken[1:]) for taken in times)
    print(f"{workload}: {ours:.1f} ms with the plugin, {theirs:.1f} ms without; {theirs / ours:.2f}x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("workloads", nargs="*", help="prefill, decode, shared or embed, as in decode:8x1024")
    parser.add_argument("--eager", action="store_true")
    parser.add_argument("--embed", metavar="MODEL")
    given = parser.parse_args()
    options = {"dtype": "bfloat16", "enforce_eager": given.eager, "kv_cache_memory_bytes": 2**29}
    engines = [start(given.embed or SMOLLM, plugin, **options) for plugin in (True, False)]
    share_weights(*engines)
    for workload in given.workloads or (["embed:8x512", "embed:32x64"] if given.embed else WORKLOADS):
        compare(engines, workload)
