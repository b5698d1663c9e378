"""Repeatable calls of the CPU kernels, for tests that run them in other threads and processes."""

import multiprocessing
import sys

import pytest
import torch

from flash_attn_compat.linear import chunk_gated_delta_rule
from tests.support import attention as conformance
from tests.support import delta_rule as linear
from tests.support.attention import CASES

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's fork, /proc and RLIMIT_AS")


def attention_job(name, backward):
    call, kwargs = conformance.prepare(CASES[name], torch.float32, backward=backward, lse=False)

    def job():
        out = call.fn(**kwargs, backend="cpu")
        return [out, *torch.autograd.grad(out, [kwargs[x] for x in "qkv"], out)] if backward else [out]

    return job


def delta_rule_job():
    kwargs = linear.prepare(linear.Case("job", initial_state=True))
    return lambda: chunk_gated_delta_rule(**kwargs, output_final_state=True, backend="cpu")


def bits(tensors):
    return [x.detach().numpy().tobytes() for x in tensors]


def assert_succeeds_in_child(start_method, target):
    child = multiprocessing.get_context(start_method).Process(target=target)
    child.start()
    child.join(120)
    status = child.exitcode
    child.kill()
    assert status == 0, "the child hangs" if status is None else "the child failed"
