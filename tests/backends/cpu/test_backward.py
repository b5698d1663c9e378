"""The precision of the CPU backward pass, and how it is shared among threads."""

import heapq
import math

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat._backends.cpu import extension
from flash_attn_compat._core.attention.request import Request
from flash_attn_compat.flash_attn_interface import _flash_attn_backward
from tests.support.attention import oracle


def gradients(q, k, v, dout, **options):
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    return torch.autograd.grad(fa.flash_attn_func(*leaves, **options, backend="cpu"), leaves, dout)


def exact_gradients(q, k, v, dout, causal):
    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    out, _ = oracle.attention(*(x[0] for x in leaves), oracle.visible(q.shape[1], k.shape[1], causal))
    return torch.autograd.grad(out, leaves, dout[0].double())


@pytest.mark.parametrize(
    ("size", "tokens", "options"),
    [
        (1e4, 48, {}),
        (100, 48, {"causal": True}),
        (1e4, 48, {"alibi_slopes": torch.ones(1)}),
        (1e4, 520, {"causal": True}),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_weights_of_large_scores_add_up_to_one(options, size, tokens, dtype, instruction_set, threads):
    threads(3)
    q, k, v = torch.randn(3, 1, tokens, 1, 128)
    q, k, v = (q * size).to(dtype), (k * size).to(dtype), v.to(dtype)
    dv = gradients(q, k, v, torch.ones_like(v), **options)[2]
    assert (dv.double().sum(1) / tokens - 1).abs().max() < max(torch.finfo(dtype).eps / 4, 1e-5)


@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
@pytest.mark.parametrize("queries, keys", [(1, 300), (3, 20), (4, 2000), (200, 200)])
def test_a_channel_that_all_keys_share_has_no_gradient(queries, keys, dropout_p, instruction_set):
    """It adds 5,000 to every score. Rounding those differently in the two passes would leave about 5e-2 here."""
    (q, dout), (k, v) = torch.randn(2, 1, queries, 2, 64), torch.randn(2, 1, keys, 1, 64)
    q[..., 5], k[..., 5] = 100, 400
    assert gradients(q, k, v, dout, dropout_p=dropout_p)[0][..., 5].abs().max() < 2e-3


@pytest.mark.parametrize("size", [1, 12, 1e4])
def test_an_lse_over_more_keys_gives_those_keys_their_share(size, instruction_set):
    """As in ring attention."""
    q, k, v, dout = torch.randn(4, 1, 96, 2, 64)
    q, k = q * size, k * size
    out, lse, _ = fa.flash_attn_func(q, k, v, return_attn_probs=True, backend="cpu")
    shares = []
    for keys, values in zip(k.chunk(3, 1), v.chunk(3, 1), strict=True):
        buffers = [torch.empty_like(x) for x in (q, keys, values)]
        _flash_attn_backward(dout, q, keys, values, out, lse, *buffers, 0.0, 64**-0.5, False, -1, -1, 0.0, None, False)
        shares.append(buffers[2])
    torch.testing.assert_close(
        torch.cat(shares, 1), exact_gradients(q, k, v, dout, False)[2].float(), rtol=0, atol=2e-3
    )


@pytest.mark.parametrize("kind", ["plain", "peaked", "tiny dout", "uneven dout", "uneven v", "large q channel"])
def test_bf16_gradients_err_little_more_than_they_must(kind, instruction_set):
    q, dout = torch.randn(2, 1, 300, 2, 72)
    k, v = torch.randn(2, 1, 300, 1, 72)
    uneven = 10 ** torch.randn(300, 1, 1)
    q *= 3 if kind == "peaked" else 1
    q[..., 0] *= 10 if kind == "large q channel" else 1
    v *= uneven.sqrt() if kind == "uneven v" else 1
    dout *= {"tiny dout": 1e-20, "uneven dout": uneven}.get(kind, 1)
    inputs = [x.bfloat16() for x in (q, k, v, dout)]
    for got, want in zip(gradients(*inputs, causal=True), exact_gradients(*inputs, True), strict=True):
        # Beside their own rounding, the gradients carry that of the saved output and of the weights.
        assert (got - want).norm() <= 3 * (want.bfloat16() - want).norm()


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("index", range(4))
def test_a_value_that_is_not_finite_takes_the_same_course_as_in_fp32(index, value, instruction_set):
    inputs = torch.randn(4, 1, 130, 1, 32).bfloat16()
    inputs[index, 0, 70, 0, 3] = value
    for got, want in zip(gradients(*inputs), gradients(*inputs.float()), strict=True):
        assert torch.equal(got.isfinite(), want.isfinite())


# batch, queries, keys, heads, key heads, head size, and the window's left and right sides
LARGE_CALLS = {
    "training": (2, 2048, 2048, 8, 2, 64, -1, 0),
    "windowed MQA": (1, 32768, 32768, 8, 1, 128, 512, 0),
    "one head": (1, 16384, 16384, 1, 1, 64, -1, 0),
    "a million tokens": (1, 2**20, 2**20, 8, 2, 128, -1, 0),
    "few keys": (1, 65536, 77, 8, 8, 64, -1, -1),
    "few queries": (1, 16, 2**20, 4, 1, 128, -1, -1),
    "short sequences": (4096, 49, 49, 6, 6, 32, -1, -1),
    "encoder": (32, 512, 512, 12, 12, 64, -1, -1),
}


@pytest.mark.parametrize("count", [2, 16, 128])
@pytest.mark.parametrize("name", LARGE_CALLS)
def test_a_large_call_yields_four_balanced_tasks_a_thread(name, count):
    batch, seqlen_q, seqlen_k, heads, heads_k, head_dim, left, right = LARGE_CALLS[name]
    q = torch.zeros(()).expand(batch, seqlen_q, heads, head_dim)
    k = torch.zeros(()).expand(batch, seqlen_k, heads_k, head_dim)
    costs = extension.kernels.backward_task_costs(count, Request.of(q, k, k, window_left=left, window_right=right), q)
    assert 4 * count <= len(costs) <= batch * heads * (seqlen_q + seqlen_k) / 16
    finish = [0.0] * count
    for cost in costs:
        heapq.heapreplace(finish, finish[0] + cost)
    assert max(finish) <= 1.25 * sum(costs) / count
