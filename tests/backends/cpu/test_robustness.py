"""The CPU kernels on huge tensors and without memory."""

import math
from pathlib import Path

import pytest
import torch

from flash_attn_compat import flash_attn_func, flash_attn_with_kvcache
from flash_attn_compat._backends import cpu
from flash_attn_compat._core.attention.request import Request
from flash_attn_compat.linear import chunk_gated_delta_rule
from tests.support import delta_rule as linear

from .jobs import assert_succeeds_in_child, attention_job, bits, delta_rule_job, linux_only


@pytest.fixture(autouse=True)
def two_threads(threads):
    threads(2)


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

    call = cpu.instruction_set(), 2, Request.of(q, k, v, softmax_scale=0.1), 24, out, torch.empty(1, 2, tokens)
    assert cpu.extension.kernels.forward(*call)
    assert cpu.extension.kernels.backward(*call, dout, dq, dk, dv, None)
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
    cache, scales = torch.ones(2, 2, 200, 1, 2**13, dtype=torch.int8), torch.ones(2, 2, 200, 1, 1)
    with pytest.raises(MemoryError):  # after the append, which is undone. Both sequences write to one slot
        flash_attn_with_kvcache(
            one.expand(2, 1, 2**13, 2**13), cache[0], cache[1, ..., :1],
            torch.randn(2, 1, 1, 2**13), torch.randn(2, 1, 1, 1),
            cache_seqlens=199, cache_batch_idx=torch.tensor([1, 1]), k_scale=scales[0], v_scale=scales[1],
        )  # fmt: skip
    assert cache.eq(1).all() and scales.eq(1).all()
    wide, gate = one.expand(1, 2, 2, 2**13), one.expand(1, 2, 2)
    with pytest.raises(MemoryError):
        chunk_gated_delta_rule(wide, wide, wide, -gate, gate)
    with pytest.raises(RuntimeError, match="allocate memory"):  # PyTorch's, for the output
        flash_attn_func(*[one.expand(1, 2**20, 8, 64)] * 3)
    assert [bits(job()) for job in jobs] == expected


@linux_only
def test_running_out_of_memory_raises_and_later_calls_work():
    assert_succeeds_in_child("spawn", run_out_of_memory)
