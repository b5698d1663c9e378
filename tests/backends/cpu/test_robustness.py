"""The CPU kernels among Python threads, after a fork, on huge tensors and without memory."""

import math
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from flash_attn_compat import flash_attn_func, flash_attn_with_kvcache
from flash_attn_compat.backends import cpu
from flash_attn_compat.core.attention.request import Request
from flash_attn_compat.linear import chunk_gated_delta_rule
from tests.support import attention as conformance
from tests.support import delta_rule as linear
from tests.support.attention import CASES

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's fork, /proc and RLIMIT_AS")


@pytest.fixture(autouse=True)
def two_threads(threads):
    threads(2)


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


def test_python_threads_get_the_same_bits():
    jobs = [attention_job(name, True) for name in ("causal", "varlen-causal", "indices-causal")]
    jobs += [attention_job(name, False) for name in ("decode-split", "prefill-int4")] + [delta_rule_job()]
    alone = [bits(job()) for job in jobs]
    with ThreadPoolExecutor(5, initializer=torch.set_num_threads, initargs=(2,)) as pool:
        assert list(pool.map(lambda job: bits(job()), jobs * 8)) == alone * 8


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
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


@pytest.fixture
def huge_zeros(tmp_path):
    """Backed by a sparse file, so only the pages in use take any room."""

    def make(*shape, dtype=torch.bfloat16):
        assert math.prod(shape[1:]) * (shape[0] - 1) > 2**31
        zeros = torch.from_file(str(tmp_path / "zeros"), shared=True, size=math.prod(shape), dtype=dtype)
        (tmp_path / "zeros").unlink()
        return zeros.view(shape)

    return make


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("index", ["cache_batch_idx", "block_table"])
def test_a_cache_of_more_than_2_31_elements(huge_zeros, index, queries):
    rows = 2**17 + 3
    k_cache, v_cache = huge_zeros(rows, 128, 2, 64), huge_zeros(rows, 128, 2, 64)
    q, k, v = torch.randn(3, 1, 100, 2, 64, dtype=torch.bfloat16)
    k_cache[-1, :100], v_cache[-1, :100] = k[0], v[0]
    last = torch.tensor([[rows - 1]] if index == "block_table" else [rows - 1], dtype=torch.int32)
    out = flash_attn_with_kvcache(
        q[:, :queries], k_cache, v_cache, k[:, :1], v[:, :1], cache_seqlens=100, **{index: last}, backend="cpu"
    )
    k, v = (torch.cat([x, x[:, :1]], 1) for x in (k, v))
    assert torch.equal(k_cache[-1, :101], k[0])
    torch.testing.assert_close(out, flash_attn_func(q[:, :queries], k, v, backend="vanilla"), rtol=0, atol=2**-6)


def test_outputs_and_gradients_of_more_than_2_31_elements(huge_zeros):
    """The public functions would fill 50 GB, so this gives the extension tensors whose few tokens lie far apart."""
    tokens = 50
    q, k, v, dout, out, dq, dk, dv = (huge_zeros(tokens, 2**20, 64, dtype=torch.float32)[None, :, :2] for _ in range(8))
    small = [x.normal_().clone().requires_grad_() for x in (q, k, v)]
    expected = flash_attn_func(*small, softmax_scale=0.1, backend="vanilla")
    gradients = torch.autograd.grad(expected, small, dout.normal_())

    call = cpu.instruction_set(), 2, Request(q, k, v, softmax_scale=0.1), 24, out, torch.empty(1, 2, tokens)
    assert cpu.extension.kernels.forward(*call, None, None)
    assert cpu.extension.kernels.backward(*call, dout, dq, dk, dv)
    torch.testing.assert_close([out, dq, dk, dv], [expected, *gradients])


@pytest.mark.parametrize("seqlen", [1, 40])
def test_the_delta_rule_on_views_of_more_than_2_31_elements(huge_zeros, seqlen):
    kwargs = linear.prepare(linear.Case("huge", seqlen=seqlen, initial_state=True)) | {"output_final_state": True}
    spread = {
        name: huge_zeros(2, 2**31 + 8, dtype=x.dtype)[:, : x[0].numel()].view(x.shape).copy_(x)
        for name, x in kwargs.items()
        if torch.is_tensor(x)
    }
    results = (chunk_gated_delta_rule(**call, backend="cpu") for call in (kwargs, kwargs | spread))
    assert bits(next(results)) == bits(next(results))


def run_out_of_memory():
    import resource

    torch.set_num_threads(2)
    jobs = [attention_job("causal", True), delta_rule_job()]
    expected = [bits(job()) for job in jobs]
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**27, resource.getrlimit(resource.RLIMIT_AS)[1]))

    # The outputs are small, and each thread's working memory is 256 MiB or more.
    one = torch.ones(())
    with pytest.raises(MemoryError):
        flash_attn_func(one.expand(2, 1, 2**13, 2**13), one.expand(2, 200, 1, 2**13), one.expand(2, 200, 1, 1))
    wide, gate = one.expand(1, 2, 2, 2**13), one.expand(1, 2, 2)
    with pytest.raises(MemoryError):
        chunk_gated_delta_rule(wide, wide, wide, -gate, gate)
    with pytest.raises(RuntimeError, match="allocate memory"):  # PyTorch's, for the output
        flash_attn_func(*[one.expand(1, 2**20, 8, 64)] * 3)
    assert [bits(job()) for job in jobs] == expected


@linux_only
def test_running_out_of_memory_raises_and_later_calls_work():
    assert_succeeds_in_child("spawn", run_out_of_memory)
