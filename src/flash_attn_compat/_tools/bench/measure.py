"""Each kind of measurement, as a record that JSON can hold."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ... import explain, use_backend
from ..._core.dispatch.op import Plan, interceptors
from .overhead import overhead_microseconds
from .rows import MEMORY_ROW, Row
from .shapes import DTYPE_NAMES, Shape
from .timing import Call, added_megabytes, interleave, tensors_of
from .workloads import Workload

Record = dict[str, Any]

# Of the difference's norm to the peer's. A peer in bf16 rounds its scores and weights too.
_AGREEMENT = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def compare(row: Row, shape: Shape, variation: str, seconds: float, limits: Record) -> Record:
    """Each contender runs for about `seconds`. `limits` are the machine's."""
    arithmetic = row.arithmetic or shape.dtype
    workload = _build(row, shape)
    result = workload.ours()
    calls, peers = {"ours": workload.ours}, []
    for name in row.peers:
        peer: Record = {"name": name}
        peers.append(peer)
        try:
            call, to_ours = workload.peers[name]()
            theirs = call()
        except Exception as error:  # not installed, no compiler, or a shape that it does not take
            peer["skipped"] = f"{type(error).__name__}: {error}".splitlines()[0]
            continue
        peer["difference"] = _difference(result, to_ours(theirs)) if to_ours else None
        if to_ours and not peer["difference"] <= _AGREEMENT[arithmetic] * workload.layers**0.5:
            peer["disagrees"] = True
        else:
            calls[name] = call

    timings = interleave(calls, seconds, shape.device)
    ours, samples = timings["ours"]
    for peer in peers:
        if timing := timings.get(peer["name"]):
            peer |= {"ms": timing.seconds * 1e3, "samples": timing.samples, "speedup": timing.seconds / ours}
    limit = "read_gb_per_s" if workload.bytes_read else f"{DTYPE_NAMES[arithmetic]}_gflops"
    rate = (workload.bytes_read or workload.flops) / ours / 1e9
    record: Record = {
        "row": row.name, "table": row.table, "variation": variation, "about": row.about.format(shape=shape),
        "shape": str(shape), "dtype": shape.dtype_name, "backend": _backend(workload.ours),
        "ms": ours * 1e3, "samples": samples, "gflops": workload.flops / ours / 1e9, "peers": peers,
    }  # fmt: skip
    if row.weighs_memory:
        record["added_mb"] = {name: added_megabytes(call, shape.device) for name, call in calls.items()}
    if row.table == "models":
        record["attention_share"] = _attention_share(workload.ours)
    if rate and shape.device == "cpu" and limit in limits:
        record["limit"] = {"of": limit, "share": rate / limits[limit]}
    return record


def thread_scaling(row: Row, shape: Shape, seconds: float) -> Record:
    """On 1, 2, 4 and so on, up to the threads in use."""
    ours, most = _build(row, shape).ours, torch.get_num_threads()

    def on(threads: int) -> None:
        torch.set_num_threads(threads)
        ours()

    counts = sorted({most, *(2**power for power in range(most.bit_length()))})
    try:
        on(most)
        timings = interleave({str(count): partial(on, count) for count in counts}, seconds, "cpu")
    finally:
        torch.set_num_threads(most)
    steps = [
        {"threads": int(count), "ms": timing.seconds * 1e3, "speedup": timings["1"].seconds / timing.seconds}
        for count, timing in timings.items()
    ]
    return {"row": row.name, "steps": steps}


def growth(row: Row, shape: Shape, seconds: float) -> Record:
    """From a quarter of the row's tokens to ten times that."""
    tokens = [shape.tokens // 4, shape.tokens // 4 * 10]
    small, large = (_build(row, replace(shape, tokens=count)) for count in tokens)
    small.ours()
    megabytes = [added_megabytes(workload.ours, shape.device) for workload in (small, large)]
    timings = interleave({"small": small.ours, "large": large.ours}, seconds, shape.device)
    ms = [timing.seconds * 1e3 for timing in timings.values()]
    time, work = ms[1] / ms[0], (large.flops or large.bytes_read) / (small.flops or small.bytes_read)
    return {"row": row.name, "tokens": tokens, "ms": ms, "added_mb": megabytes, "time": time, "work": work}


def memory(backend: str, quick: bool) -> Record:
    shape = MEMORY_ROW.shape.shrunk() if quick else MEMORY_ROW.shape
    record: Record = {"backend": backend, "shape": str(shape)}
    with use_backend(backend):
        ours = _build(MEMORY_ROW, shape).ours
        if (route := explain(ours)).backend is None:
            return record | {"skipped": "; ".join(route.declined[backend])}
        return record | {"added_mb": added_megabytes(ours, "cpu")}


def overhead(seconds: float) -> Record:
    return {"us": overhead_microseconds(seconds)}


def _build(row: Row, shape: Shape) -> Workload:
    torch.manual_seed(0)
    return row.build(shape)


def _backend(ours: Call) -> str | None:
    try:
        return explain(ours).backend
    except ValueError:  # it makes no attention call, as in the replay of a CUDA graph
        return None


def _attention_share(model: Call) -> float:
    """Of one more call's time, the part that our kernels take."""
    spent = 0.0

    def timed(op: Any, plan: Plan, request: Any) -> Any:
        nonlocal spent
        start = time.perf_counter()
        result = plan.kernel.forward(request)
        spent += time.perf_counter() - start
        return result

    interceptors.append(timed)
    try:
        start = time.perf_counter()
        model()
        return spent / (time.perf_counter() - start)
    finally:
        interceptors.remove(timed)


def _difference(ours: Any, theirs: Any) -> float:
    pairs = zip(tensors_of(ours), tensors_of(theirs), strict=True)
    return torch.stack([(x.float() - y.float()).norm() / y.float().norm() for x, y in pairs]).max().item()
