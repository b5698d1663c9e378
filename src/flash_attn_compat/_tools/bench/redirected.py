"""The cost of redirecting CUDA. That cannot be undone, so the redirected model runs in a process of its own."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import torch

from ..._integrations.cuda_redirect import redirect
from . import models
from .peers import Peer
from .shapes import Shape
from .timing import Call
from .workloads import Workload

_STEPS = 16  # in one call, because the other process's idle threads spin for some milliseconds after its turn

_generate: Call  # in the worker


def decode(shape: Shape) -> Workload:
    """Our time includes sending the logits back from the other process."""
    worker = ProcessPoolExecutor(1, get_context("spawn"), _start, (shape, torch.get_num_threads()))
    return Workload(
        lambda: torch.from_numpy(worker.submit(_logits).result()).to(shape.dtype),
        {"written for the CPU": lambda: Peer(_build(shape, "cpu"))},
    )


def _build(shape: Shape, device: str) -> Call:
    torch.manual_seed(0)
    if device == "cuda":  # whose seed gives other numbers than the host's
        torch.cuda.set_rng_state(torch.get_rng_state())
    with torch.device(device):
        step = models.decode(shape).ours
    return lambda: [step() for _ in range(_STEPS)][-1]


def _start(shape: Shape, threads: int) -> None:
    global _generate
    torch.set_num_threads(threads)
    redirect("cpu", hopper=False)
    _generate = _build(shape, "cuda")


@torch.no_grad()
def _logits() -> Any:
    return _generate().float().numpy()
