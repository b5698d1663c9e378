"""That the benchmark compares like with like and reports rightly. Nothing here asserts a speed."""

import json
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from flash_attn_compat import flash_attn_func
from flash_attn_compat._backends import cpu
from flash_attn_compat._core.dispatch.router import Route
from flash_attn_compat._tools import cli
from flash_attn_compat._tools.bench import measure, peers, routed, timing, workloads
from flash_attn_compat._tools.bench.rows import CPU_ROWS, MODEL_ROWS, ROWS, SWEEP_ROWS
from flash_attn_compat._tools.bench.shapes import Shape

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:`past_key_values`")
SMALL = Shape(50, 4, 2, 16, batch=2, quick=True)
LIMITS = {"fp32_gflops": 1.0, "bf16_gflops": 2.0, "fp16_gflops": 2.0, "read_gb_per_s": 1.0}


@pytest.fixture
def bench(capsys, monkeypatch):
    monkeypatch.setattr("flash_attn_compat._tools.bench.machine.measure_limits", lambda: LIMITS)
    return lambda *words: (cli.main(["bench", "--quick", *words]), capsys.readouterr().out)


def test_every_cpu_row_runs_on_our_kernel_and_agrees_with_its_peers(bench, tmp_path):
    status, text = bench("--json", "--plot", str(tmp_path / "speed.svg"))
    results = json.loads(text)
    assert status == 0 and results["machine"]["instruction_set"] == cpu.instruction_set()
    records = results["comparisons"][: len(CPU_ROWS)]
    assert [record["row"] for record in records] == [row.name for row in CPU_ROWS]
    assert {record["backend"] for record in records} - {None} == {"cpu"}
    for record in records:
        peer = record["peers"][0]
        assert peer["difference"] < 0.02 and peer["speedup"] == pytest.approx(peer["ms"] / record["ms"])
    assert torch.get_float32_matmul_precision() == "highest"
    assert set(results["overhead"][0]["us"]) == {"dense", "varlen", "decode", "append"}
    assert "train vs SDPA" in (tmp_path / "speed.svg").read_text()


def test_the_sweep_prints_a_line_for_each_shape(bench):
    assert len({row.shape for row in SWEEP_ROWS}) >= 2 * 40
    status, text = bench("sweep-llama3-*", "sweep-sdxl-cross-bf16")
    lines = {line.split()[1]: line for line in text.splitlines() if line.startswith("| sweep-")}
    assert status == 0 and lines["sweep-llama3-chunk"].count("SDPA: ") == 2
    assert lines["sweep-sdxl-cross"].count("SDPA: ") == 1 and "of 7 shapes" in text


def test_serving_rows_agree_with_their_peer_on_shared_pages_and_several_queries(bench):
    status, text = bench("serving-smollm2-*")
    assert status == 0 and text.count("gather + SDPA: ") == 6 and "(80 shared)" in text and "of 6 shapes" in text


def test_whole_models_agree_with_every_stock_setting(bench):
    status, text = bench("model-*-fp32", "--json")
    records = json.loads(text)["comparisons"]
    assert status == 0 and len(records) == len(MODEL_ROWS) // 2
    for record in records:
        assert record["backend"] == "cpu" and all(peer["difference"] < 1e-4 for peer in record["peers"])
        assert 0 < record["attention_share"] < 1


def test_a_row_can_compare_memory(bench, monkeypatch):
    monkeypatch.setattr(measure, "added_megabytes", lambda call, device: 7)
    assert bench("rms-norm")[1].splitlines()[-1].replace(" ", "") == "|rms-norm|7|torch.nn.functional:7|"


def test_each_call_of_the_new_length_row_has_a_new_length(monkeypatch):
    monkeypatch.setattr(workloads, "flash_attn_func", lambda q, k, v, **options: k.shape[1])
    workload = workloads.new_length(SMALL)
    repeated = workload.peers["a repeated length"]().call
    assert len({workload.ours() for _ in range(100)}) == 100 and len({repeated() for _ in range(100)}) == 1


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
    monkeypatch.setitem(sys.modules, "vllm", None)
    status, text = bench("encoder")
    assert status == 0 and "zentorch was skipped" in text and "vLLM was skipped" in text
    assert "skipped" not in bench("encoder", "--peer", "sdpa")[1]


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


@pytest.mark.parametrize(("row", "share"), [("prefill-fp32", 4), ("prefill-medium", 2)])
def test_the_limit_is_that_of_the_precision_allowed(row, share, monkeypatch):
    monkeypatch.setattr(measure, "interleave", lambda *args: {"ours": timing.Timing(1e-3, 5)})
    shape = Shape(100, 2, 2, 50, causal=False, dtype=torch.float32)  # 4e6 operations
    assert measure.compare(ROWS[row], shape, "", 1, LIMITS)["limit"]["share"] == pytest.approx(share)


def test_the_speed_up_is_over_the_fastest_peer(bench, monkeypatch):
    times = {"ours": timing.Timing(1e-3, 5), "our fp32": timing.Timing(3e-3, 5), "SDPA": timing.Timing(2e-3, 5)}
    monkeypatch.setattr(measure, "interleave", lambda *args: times)
    cells = [cell.strip() for cell in bench("prefill-medium")[1].splitlines()[-1].split("|")]
    assert cells[3:7] == ["1", "SDPA: 2", "2.00x", "our fp32 3.00x"]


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
    assert replace(SMALL, queries=7).pairs() == 2 * torch.ones(50, 50).tril()[-7:].sum()
    assert workloads.top_k(SMALL).flops == workloads.dense(replace(SMALL, batch=1)).flops  # every block is selected


def test_the_sparse_cuda_rows_run_on_the_cpu_too():
    for name in "cuda-top-k", "cuda-block-mask":
        shape = replace(SMALL, heads_k=4)
        only_dense = ROWS[name]._replace(peers=("dense",))
        (peer,) = measure.compare(only_dense, shape, "", 1e-3, {})["peers"]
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
            return lambda q, k, v, **options: (self.name, function, set(options) - {"causal"})

    monkeypatch.setattr(routed, "import_real", lambda name: Module(name=name))
    monkeypatch.setattr(routed, "explain", lambda call: Route("flash_attn", {}, details=(f"{generation} 1.0",)))
    assert routed.direct_call(workloads.decode(SMALL).ours)() == expected


def test_there_is_no_direct_peer_on_another_route():
    with pytest.raises(LookupError, match="runs on cuda"):
        routed.direct_call(partial(flash_attn_func, *SMALL.qkv(1, 4)))
