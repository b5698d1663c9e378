"""That the benchmark compares like with like and reports rightly. Nothing here asserts a speed."""

import json
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from flash_attn_compat import cli, flash_attn_func
from flash_attn_compat.backends import cpu
from flash_attn_compat.bench import measure, peers, report, routed, timing, workloads
from flash_attn_compat.bench.rows import CPU_ROWS, CUDA_ROWS, ROWS
from flash_attn_compat.bench.shapes import Shape
from flash_attn_compat.core.dispatch.router import Route

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
SMALL = Shape(50, 4, 2, 16, batch=2, quick=True)
LIMITS = {"fp32_gflops": 1.0, "bf16_gflops": 2.0, "read_gb_per_s": 1.0}


@pytest.fixture
def bench(capsys, monkeypatch):
    monkeypatch.setattr("flash_attn_compat.bench.machine.measure_limits", lambda: LIMITS)
    return lambda *words: (cli.main(["bench", "--quick", *words]), capsys.readouterr().out)


def test_every_cpu_row_runs_on_our_kernel_and_agrees_with_its_peers(bench, tmp_path):
    status, text = bench("--json", "--plot", str(tmp_path / "speed.svg"))
    results = json.loads(text)
    assert status == 0 and results["machine"]["instruction_set"] == cpu.instruction_set()
    assert [(r["row"], r["backend"]) for r in results["comparisons"][: len(CPU_ROWS)]] == [
        (row.name, "cpu") for row in CPU_ROWS
    ]
    for record in results["comparisons"][: len(CPU_ROWS)]:
        peer = record["peers"][0]
        assert peer["difference"] < 0.02 and peer["speedup"] == pytest.approx(peer["ms"] / record["ms"])
        assert peer["met"] is None
    assert set(results["overhead"][0]["us"]) == {"dense", "varlen", "decode", "append"}
    assert "decode vs gather + SDPA" in (tmp_path / "speed.svg").read_text()


def test_selection_and_the_further_tables(bench):
    threads = torch.get_num_threads()
    options = "--nearby --scaling --growth --no-peers --threads 2 --instruction-set baseline"
    status, text = bench("Decode_int*", *options.split())
    assert status == 0 and torch.get_num_threads() == threads and "prefill" not in text
    for part in "2 threads", "baseline", "decode-int4, groups of 7", "1.00x", "40 to 400", "of bandwidth", "vanilla":
        assert part in text


def test_a_peer_that_disagrees_is_not_timed_and_fails_the_run(bench, monkeypatch):
    sdpa = peers.sdpa
    monkeypatch.setattr(peers, "sdpa", lambda q, k, v, causal: sdpa(q, k, v, not causal))
    status, text = bench("encoder")
    assert status == 1 and "DISAGREES" in text


def test_a_missing_peer_is_named(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "zentorch", None)
    status, text = bench("encoder")
    assert status == 0 and "zentorch was skipped" in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["prefil"], "the rows are prefill, "),
        (["--seconds", "0"], "positive"),
        (["--threads", "two"], "positive whole number"),
        (["--plot", "missing/speed.png"], "folder that exists"),
        (["--plot", "speed.txt"], ".png"),
        (["--instruction-set", "mmx"], "baseline"),
    ],
)
def test_bad_arguments(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["bench", *words])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("row", "peer", "zen5", "general"),
    [
        ("prefill", "SDPA", 4, 1.1),
        ("prefill", "zentorch", 1.25, 1.1),
        ("prefill-fp32", "zentorch", None, 1.1),
        ("window", "flex_attention", 4.7, 2.35),
        ("tiny", "SDPA", 0.625, 0.625),
        ("cuda-top-k", "dense", 4, 4),
    ],
)
def test_targets_follow_the_processor(row, peer, zen5, general):
    assert (ROWS[row].target(peer, "Zen 5"), ROWS[row].target(peer, "general")) == (zen5, general)


def test_verdicts_from_given_times(monkeypatch):
    times = {"ours": timing.Timing(1e-3, 5), "SDPA": timing.Timing(3e-3, 5)}
    monkeypatch.setattr(measure, "interleave", lambda *args: times)
    shape = Shape(100, 2, 2, 50, causal=False)  # 4e6 operations in a millisecond, of a peak of 2e9 a second
    for targets, met in ("Zen 5", False), ("general", True):
        record = measure.compare(ROWS["prefill"], shape, "", measure.Settings(1, LIMITS | {"targets": targets}))
        assert (record["peers"][0]["speedup"], record["peers"][0]["met"]) == (pytest.approx(3), met)
        assert record["limit"] == {"of": "bf16_gflops", "share": pytest.approx(2), "target": 0.7, "met": True}
    machine = dict.fromkeys(["processor", "family", "threads", "instruction_set", "torch", "targets", "gpu"])
    assert "3.00x    1.1x met  200% of peak; 70% met" in report.render({"machine": machine, "comparisons": [record]})


def test_repeats_are_budgeted_by_time_and_interleaved(monkeypatch):
    clock, order = [0.0], []

    def call(name, seconds):
        order.append(name)
        clock[0] += seconds

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    timings = timing.interleave({"a": partial(call, "a", 0.25), "b": partial(call, "b", 8)}, 1, "cpu")
    assert timings == {"a": (0.25, 4), "b": (8, 2)} and "".join(order) == "abaabaa"


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's counters")
def test_memory_counts_temporaries_and_not_results():
    assert timing.added_megabytes(lambda: torch.ones(10**7) + 1, "cpu") == pytest.approx(40, abs=8)


def test_work_counts_the_visible_pairs():
    assert workloads.dense(SMALL).flops == 4 * 4 * 16 * 2 * torch.ones(50, 50).tril().sum()
    assert workloads.window(SMALL).flops == 4 * 4 * 16 * 2 * torch.ones(50, 50).tril().triu(-32).sum()
    assert workloads.top_k(SMALL).flops == workloads.dense(replace(SMALL, batch=1)).flops  # every block is selected


def test_the_sparse_cuda_rows_run_on_the_cpu_too():
    for row in CUDA_ROWS[-2:]:
        shape = replace(SMALL, heads_k=4)
        only_dense = row._replace(speedups={"dense": 4})
        (peer,) = measure.compare(only_dense, shape, "", measure.Settings(1e-3, {}))["peers"]
        assert peer["ms"] > 0 and peer["difference"] is None


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ("FA2", ("flash_attn", "flash_attn_with_kvcache", {"cache_seqlens", "block_table"})),
        ("FA3", ("flash_attn_interface", "flash_attn_with_kvcache", {"cache_seqlens", "page_table"})),
        ("FA4", ("flash_attn.cute", "flash_attn_varlen_func", {"seqused_k", "page_table"})),
    ],
)
def test_the_direct_peer_is_the_routed_generation(generation, expected, monkeypatch):
    class Module(SimpleNamespace):
        def __getattr__(self, function):
            return lambda q, k, v, **options: (self.name, function, set(options))

    monkeypatch.setattr(routed, "import_real", lambda name: Module(name=name))
    monkeypatch.setattr(routed, "explain", lambda call: Route("flash_attn", {}, details=(f"{generation} 1.0",)))
    assert routed.direct_call(workloads.decode(SMALL).ours)() == expected


def test_there_is_no_direct_peer_on_another_route():
    with pytest.raises(LookupError, match="runs on cuda"):
        routed.direct_call(partial(flash_attn_func, *SMALL.qkv(1, 4)))
