"""Tests every backend on this machine's GPU, times the CUDA benchmarks, and writes a report.

With TRITON_INTERPRET=1 it rehearses all that on the CPU.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch

from flash_attn_compat._tools.bench.fused import FEATURES
from flash_attn_compat._tools.cli.info import render
from flash_attn_compat._tools.diagnostics.machine import describe
from tests.vendors.gpu import card, report

# Shares of the whole time: when the last test may start, and when a process that still runs is stopped.
LAST_START, TESTS_END = 0.55, 0.65
# The benchmark's rows, by the backend that they need.
ROWS = {
    "triton": [*(f"cuda-{feature}" for feature in FEATURES), "cuda-pages", "cuda-append"],
    "torch": ["cuda-sdpa", "cuda-new-lengths"],
    "flash_attn": ["cuda-dense*", "cuda-varlen*", "cuda-decode*"],
    "tilelang": ["cuda-top-k", "cuda-block-mask"],
}
TIMED_OUT = None


def execute(command, end, **environment):
    """The exit status and the output."""
    with tempfile.TemporaryFile("w+") as output:
        with psutil.Popen(command, env=os.environ | environment, stdout=output, stderr=output) as process:
            try:
                status = process.wait(max(0, end - time.time()))
            except psutil.TimeoutExpired:
                status = TIMED_OUT
                for started in *process.children(recursive=True), process:  # the sanitizer runs Python as a child
                    started.kill()
        output.seek(0)
        return status, output.read()


def run_tests(file, start, seconds, prefix=(), **environment):
    """The exit status, the output and a record of each test. After a crash, a new process runs the rest."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        log.touch()
        command = [*prefix, sys.executable, "-m", "pytest", "-q", "--tb=line", str(Path(__file__).parent / file)]
        environment |= {"GPU_LOG": str(log), "GPU_DEADLINE": str(start + LAST_START * seconds), "OMP_NUM_THREADS": "2"}
        records = []
        while True:
            status, output = execute(command, start + TESTS_END * seconds, **environment)
            before, records = records, report.read_log(log)
            crashed = status is not TIMED_OUT and (status < 0 or status == report.CRASHED)
            if not crashed or len(records) == len(before):
                return status, output, records


def summary(runs):
    """Whether these runs of pytest passed, and their part of the report."""
    parts = [report.tally([record for _, _, records in runs for record in records])]
    for status, output, records in runs:
        if status is TIMED_OUT:
            parts.append("A process was stopped at its time limit: a kernel hung, or compiling took too long.")
        elif status and not any(record["outcome"] == "failed" for record in records):
            parts.append(f"A process ended with status {status}:\n\n{report.block(output[-3000:])}")
    outcomes = {record["outcome"] for _, _, records in runs for record in records}
    if report.OUT_OF_TIME in outcomes:
        parts.append("Some tests did not start in time. Run it again, with the kernels cached, or raise `--minutes`.")
    return all(status == 0 for status, _, _ in runs) and outcomes <= {"passed", "skipped"}, "\n\n".join(parts)


def sanitize(tool, start, seconds):
    toolkit = os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if not card.REHEARSAL and not (program and torch.version.cuda and {"triton", "tilelang"} & {*card.backends()}):
        return True, "Not run: it needs an NVIDIA GPU, the CUDA toolkit's compute-sanitizer, and Triton or TileLang."
    # racecheck has false alarms on Triton's reductions, so what it finds is shown, and decides nothing.
    prefix = [] if card.REHEARSAL else [program, "--tool", tool, "--error-exitcode", str(int(tool != "racecheck"))]
    # PyTorch's allocator would hide an access past the end of a tensor.
    run = run_tests("test_sanitized.py", start, seconds, prefix, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    passed, text = summary([run])
    return passed, f"{text}\n\n{report.block(run[1][-3000:])}" if passed and tool == "racecheck" else text


def benchmark(backend, end):
    """It fails if a peer disagrees, or time runs out. A slow row is only reported."""
    rows = ["--quick", "--no-peers", "tiny"] if card.REHEARSAL else ROWS[backend]
    status, output = execute([sys.executable, "-m", "flash_attn_compat", "bench", "--seconds", "0.3", *rows], end)
    if status is TIMED_OUT:
        return False, f"Out of time. Run `python -m flash_attn_compat bench {' '.join(rows)}`."
    return status == 0, report.block(output[-3000:]) if status else output.strip()


def count_workers():
    """Each takes a core, and about 3 GiB of memory on the host and 1 GiB on the card."""
    if card.REHEARSAL:
        return 1
    on_card = torch.get_device_module(card.DEVICE).get_device_properties(card.DEVICE).total_memory
    return max(1, min(12, psutil.cpu_count() - 2, psutil.virtual_memory().total // 3 >> 30, (on_card >> 30) - 3))


def main():
    parser = argparse.ArgumentParser(prog="tests/vendors/gpu/run.sh", description=__doc__)
    parser.add_argument("--minutes", type=float, default=15, help="the run fails if its tests do not fit")
    parser.add_argument("--workers", type=int, help="processes that run tests; by default, as many as fit")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    options = parser.parse_args()
    if card.DEVICE.type == "cpu" and not card.REHEARSAL:
        sys.exit(f"{sys.executable} finds no GPU. Set PYTHON to one that does, or TRITON_INTERPRET=1 for a rehearsal.")

    start, seconds, workers = time.time(), options.minutes * 60, options.workers or count_workers()
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")  # FA4 keeps its kernels on disk
    print(
        f"Testing {', '.join(card.backends())} on {card.DEVICE}, for at most {options.minutes:g} minutes.", flush=True
    )
    with ThreadPoolExecutor(workers + 2) as pool:
        shards = [
            pool.submit(run_tests, "test_backends.py", start, seconds, GPU_SHARD=f"{index}/{workers}")
            for index in range(workers)
        ]
        watched = {tool: pool.submit(sanitize, tool, start, seconds) for tool in ("racecheck", "memcheck")}
    sections = {"Tests": summary([shard.result() for shard in shards])}
    sections |= {f"compute-sanitizer's {tool}": found.result() for tool, found in watched.items()}
    for backend in ROWS:
        if backend in card.backends() and card.DEVICE.type != "xpu":
            sections[f"Speed of `{backend}`"] = benchmark(backend, start + seconds)

    passed = all(fine for fine, _ in sections.values())
    title = "A rehearsal on the CPU, with no CUDA graph or sanitizer" if card.REHEARSAL else "GPU report"
    parts = [f"# {title}", f"It {'passed' if passed else 'FAILED'}, and took {time.time() - start:.0f} seconds."]
    parts.append(report.block(render(describe(), evidence=False)))
    parts += [f"## {name}{'' if fine else ' (FAILED)'}\n\n{text}" for name, (fine, text) in sections.items()]
    options.report.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    print(*parts, f"This report is in {options.report}.", sep="\n\n")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
