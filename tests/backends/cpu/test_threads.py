"""The CPU kernels on each thread pool: among Python threads, and after a fork."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from flash_attn_compat._backends import cpu
from flash_attn_compat._backends.cpu import thread_pool
from flash_attn_compat._tools.diagnostics.machine import describe
from tests.support import attention as conformance
from tests.support.attention import CASES

from .jobs import assert_succeeds_in_child, attention_job, bits, delta_rule_job, linux_only


@pytest.fixture(params=["torch_parallel_for", "GOMP_parallel", "own"])
def pool(request, threads):
    addresses = [
        thread_pool.address_of(name) * (name == request.param) for name in ("torch_parallel_for", "GOMP_parallel")
    ]
    if request.param != "own" and not any(addresses):
        pytest.skip(f"this PyTorch has no {request.param}")
    threads(2)
    cpu.extension.kernels.share_pool(*addresses)
    yield request.param
    cpu.extension.kernels.share_pool(0, 0)
    thread_pool.choose(cpu.extension.kernels)


def test_info_names_the_pool(pool):
    assert f"""thread pool: {"our own" if pool == "own" else "PyTorch's"}""" in describe()["devices"]["cpu"]


@pytest.mark.parametrize("pool", ["own"], indirect=True)
@pytest.mark.parametrize("choice, shared", [("", True), ("PyTorch", True), (" own", False)])
def test_the_environment_chooses_the_pool(pool, monkeypatch, choice, shared):
    monkeypatch.setenv(thread_pool.ENVIRONMENT_VARIABLE, choice)
    thread_pool.choose(cpu.extension.kernels)
    assert cpu.shares_thread_pool() == shared


def test_an_unknown_pool_is_refused(monkeypatch):
    monkeypatch.setenv(thread_pool.ENVIRONMENT_VARIABLE, "tbb")
    with pytest.raises(ValueError, match="FLASH_ATTN_COMPAT_THREAD_POOL is 'tbb'"):
        thread_pool.choose(cpu.extension.kernels)


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_our_pool_keeps_its_threads(threads):
    job = attention_job("causal", False)

    def child():
        def threads_left_by_a_call(count):
            torch.set_num_threads(count)
            before = psutil.Process().num_threads()
            job()
            return psutil.Process().num_threads() - before

        assert [threads_left_by_a_call(count) for count in (2, 2, 3, 2)] == [1, 0, 1, 0]

    assert_succeeds_in_child("fork", child)


def test_python_threads_get_the_same_bits(pool):
    jobs = [attention_job(name, True) for name in ("causal", "varlen-causal", "indices-causal")]
    jobs += [attention_job(name, False) for name in ("decode-split", "prefill-int4")] + [delta_rule_job()]
    alone = [bits(job()) for job in jobs]
    with ThreadPoolExecutor(5, initializer=torch.set_num_threads, initargs=(2,)) as callers:
        assert list(callers.map(lambda job: bits(job()), jobs * 8)) == alone * 8


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads(pool):
    jobs = [attention_job("causal", False), attention_job("decode-split", False), delta_rule_job()]
    torch.ones(1 << 20).exp()  # PyTorch's OpenMP pool is now running
    expected = [bits(job()) for job in jobs]

    def child():
        assert torch.get_num_threads() == 2
        assert [bits(job()) for job in jobs] == expected
        torch.set_num_threads(1)  # PyTorch's own operators need this after a fork
        conformance.run(CASES["causal"], "cpu", torch.float32, may_decline=False)

    assert_succeeds_in_child("fork", child)
    assert [bits(job()) for job in jobs] == expected


FIRST_CALL_IN_CHILD = """
import os, signal, torch, flash_attn_compat
torch.set_num_threads(2)
x = torch.zeros(1, 512, 4, 64).exp()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(int(abs(flash_attn_compat.flash_attn_func(x, x, x).numpy() - 1).max() > 1e-5))
assert os.wait()[1] == 0
"""


@linux_only
def test_the_first_call_may_come_after_the_fork():
    subprocess.run([sys.executable, "-c", FIRST_CALL_IN_CHILD], check=True)
