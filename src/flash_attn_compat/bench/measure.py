"""Each kind of measurement, as a record that JSON can hold. `met` is None where there is no target."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from ..core.dispatch.router import explain, use_backend
from .overhead import overhead_microseconds
from .rows import MEMORY_LIMIT_MB, MEMORY_SHAPE, MEMORY_WORKLOAD, Row
from .shapes import Shape
from .timing import Call, added_megabytes, interleave, tensors_of
from .workloads import Workload

Record = dict[str, Any]

# Of the difference's norm to the peer's. A peer in bf16 rounds its scores and weights too.
_AGREEMENT = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
_NOISE = 1.15  # the factor by which time may seem to outgrow the work


class Settings(NamedTuple):
    seconds: float  # for each contender
    machine: dict[str, Any]


def compare(row: Row, shape: Shape, variation: str, settings: Settings) -> Record:
    workload = _build(row.build, shape)
    result = workload.ours()
    calls, peers = {"ours": workload.ours}, []
    for name in row.speedups:
        peer: Record = {"name": name}
        peers.append(peer)
        try:
            call, to_ours = workload.peers[name]()
            theirs = call()
        except Exception as error:  # not installed, no compiler, or a shape that it does not take
            peer["skipped"] = f"{type(error).__name__}: {error}".splitlines()[0]
            continue
        peer["difference"] = _difference(result, to_ours(theirs)) if to_ours else None
        if to_ours and not peer["difference"] <= _AGREEMENT[shape.dtype]:
            peer["disagrees"] = True
        else:
            calls[name] = call

    timings = interleave(calls, settings.seconds, shape.device)
    seconds, samples = timings["ours"]
    for peer in peers:
        if timing := timings.get(peer["name"]):
            speedup, extra = timing.seconds / seconds, (seconds - timing.seconds) * 1e6
            target = None if shape.quick else row.target(peer["name"], settings.machine["targets"])
            peer |= {"ms": timing.seconds * 1e3, "samples": timing.samples, "speedup": speedup, "target": target}
            peer["met"] = target and speedup >= target
            if row.extra_microseconds is not None and not shape.quick:
                peer |= {"extra_us": extra, "target_extra_us": row.extra_microseconds}
                peer["met"] = round(extra) <= row.extra_microseconds
    return {
        "row": row.name, "variation": variation, "shape": str(shape), "backend": _backend(workload.ours),
        "ms": seconds * 1e3, "samples": samples, "gflops": workload.flops / seconds / 1e9, "peers": peers,
        **_share(row, shape, workload, seconds, settings),
    }  # fmt: skip


def thread_scaling(row: Row, shape: Shape, settings: Settings) -> Record:
    """On 1, 2, 4 and so on, up to the threads in use."""
    ours, most = _build(row.build, shape).ours, torch.get_num_threads()

    def on(threads: int) -> None:
        torch.set_num_threads(threads)
        ours()

    counts = sorted({most, *(2**power for power in range(most.bit_length()))})
    try:
        on(most)
        timings = interleave({str(count): partial(on, count) for count in counts}, settings.seconds, "cpu")
    finally:
        torch.set_num_threads(most)
    steps = [
        {"threads": int(count), "ms": timing.seconds * 1e3, "speedup": timings["1"].seconds / timing.seconds}
        for count, timing in timings.items()
    ]
    return {"row": row.name, "steps": steps}


def growth(row: Row, shape: Shape, settings: Settings) -> Record:
    """From a quarter of the row's tokens to ten times that."""
    tokens = [shape.tokens // 4, shape.tokens // 4 * 10]
    small, large = (_build(row.build, replace(shape, tokens=count)) for count in tokens)
    small.ours()
    megabytes = [added_megabytes(workload.ours, shape.device) for workload in (small, large)]
    timings = interleave({"small": small.ours, "large": large.ours}, settings.seconds, shape.device)
    ms = [timing.seconds * 1e3 for timing in timings.values()]
    time, work = ms[1] / ms[0], large.flops / small.flops
    met = None if shape.quick else time <= work * _NOISE
    return {"row": row.name, "tokens": tokens, "ms": ms, "added_mb": megabytes, "time": time, "work": work, "met": met}


def memory(backend: str, quick: bool) -> Record:
    shape = MEMORY_SHAPE.shrunk() if quick else MEMORY_SHAPE
    record: Record = {"backend": backend, "shape": str(shape), "target_mb": MEMORY_LIMIT_MB}
    with use_backend(backend):
        ours = _build(MEMORY_WORKLOAD, shape).ours
        if (route := explain(ours)).backend is None:
            return record | {"skipped": "; ".join(route.declined[backend])}
        megabytes = added_megabytes(ours, "cpu")
    return record | {"added_mb": megabytes, "met": None if quick or megabytes is None else megabytes < MEMORY_LIMIT_MB}


def overhead(settings: Settings) -> Record:
    return {"us": overhead_microseconds(settings.seconds)}


def _build(build: Callable[[Shape], Workload], shape: Shape) -> Workload:
    torch.manual_seed(0)
    return build(shape)


def _backend(ours: Call) -> str | None:
    try:
        return explain(ours).backend
    except ValueError:  # a CUDA graph makes no call
        return None


def _difference(ours: Any, theirs: Any) -> float:
    pairs = zip(tensors_of(ours), tensors_of(theirs), strict=True)
    return torch.stack([(x.float() - y.float()).norm() / y.float().norm() for x, y in pairs]).max().item()


def _share(row: Row, shape: Shape, workload: Workload, seconds: float, settings: Settings) -> Record:
    """How much of the processor's limit we reach: read bandwidth where memory bounds the workload, else the peak."""
    if workload.bytes_read:
        limit, done, target = "read_gb_per_s", workload.bytes_read, row.bandwidth_share
    else:
        limit = "bf16_gflops" if shape.dtype == torch.bfloat16 else "fp32_gflops"
        done, target = workload.flops, row.peak_share
    if shape.device != "cpu" or limit not in settings.machine:
        return {}
    share, target = done / seconds / 1e9 / settings.machine[limit], None if shape.quick else target
    return {"limit": {"of": limit, "share": share, "target": target, "met": target and share >= target}}
