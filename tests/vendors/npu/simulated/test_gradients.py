"""What the conformance suite cannot see: dropout from the vendor's generator, and an LSE that the caller uses."""

from dataclasses import replace

import pytest
import torch

import flash_attn_compat as fa
from tests.support.attention import CASES, oracle, prepare, run
from tests.vendors.npu.simulation.machine import MACHINE


@pytest.mark.parametrize("chip", ["910B", "950"])
@pytest.mark.parametrize("lengths", [[(24, 24)] * 2, [(30, 11), (0, 4), (9, 32)]], ids=["equal", "ragged"])
def test_dropout_is_the_same_in_both_passes(boot, chip, lengths):
    """The values are unit vectors, so the output shows which weights were kept."""
    boot(chip)
    torch.manual_seed(0)
    sizes = list(zip(*lengths, strict=True))
    q, k, dout = (torch.randn(sum(sizes[side]), 2, 32) for side in (0, 1, 0))
    v = torch.cat([torch.eye(32)[:n, None].expand(-1, 2, -1) for n in sizes[1]])
    offsets = [torch.tensor([0, *side]).cumsum(0).to("npu") for side in sizes]
    ours, exact = ([x.to(to).requires_grad_() for x in (q, k, v)] for to in ("npu", torch.float64))
    out, again = (fa.flash_attn_varlen_func(*ours, *offsets, 32, 32, 0.3, causal=True, backend="npu") for _ in "12")
    moved = dout.to("npu")
    MACHINE.forget()
    out.backward(moved)
    assert (MACHINE.host_reads, MACHINE.blocking_uploads) == (1, 0)  # the random state
    assert not torch.equal(out.cpu(), again.cpu())

    parts, kept = [], []
    splits = (x.split(sizes[side]) for x, side in zip((*exact, out.detach().cpu()), (0, 1, 1, 0), strict=True))
    for q_b, k_b, v_b, out_b in zip(*splits, strict=True):
        visible, keep = oracle.visible(len(q_b), len(k_b), causal=True), out_b.transpose(0, 1)[..., : len(k_b)] != 0
        parts.append(oracle.attention(q_b, k_b, v_b, visible, keep=keep / 0.7)[0])
        kept.append(keep[:, visible].flatten())
    assert torch.cat(kept).float().mean() == pytest.approx(0.7, abs=0.06)
    torch.cat(parts).backward(dout.double())
    got, want = [out, *(x.grad for x in ours)], [torch.cat(parts), *(x.grad for x in exact)]
    torch.testing.assert_close([x.cpu() for x in got], [x.float() for x in want])


@pytest.mark.parametrize("name", ["causal-more-queries", "varlen-uneven-sinks", "indices-varlen"])
def test_gradient_through_the_lse(name):
    grads = []
    for backend, device in ("npu", "npu"), ("vanilla", "cpu"):
        call, kwargs = prepare(replace(CASES[name], head_dim=16), torch.float32, device, backward=True)
        out, lse, _ = call.fn(**kwargs, backend=backend)
        loss = out.square().sum() + lse.where(lse.isfinite(), 0).square().sum()
        grads.append([x.cpu() for x in torch.autograd.grad(loss, [kwargs[x] for x in "qkv"])])
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("head_dim", [16, 24])
def test_training_beside_a_constant_bias(dtype, head_dim):
    """Models write the lowest float for a hidden key, and a row of those is an average of the keys that it sees."""
    torch.manual_seed(0)
    qkv, dout, bias = torch.randn(3, 2, 9, 2, head_dim), torch.randn(2, 9, 2, head_dim), torch.randn(2, 9, 9)
    bias[:, 3], bias[0, 5], bias[1, :, 2] = torch.finfo(dtype).min, -torch.inf, -torch.inf
    results = []
    for backend, on in ("npu", "npu"), ("vanilla", "cpu"):
        leaves = [x.to(dtype).to(on).requires_grad_() for x in qkv]
        out = fa.flash_attn_func(*leaves, causal=True, attn_bias=bias.to(dtype).to(on), backend=backend)
        results.append([x.cpu() for x in (out, *torch.autograd.grad(out, leaves, dout.to(dtype).to(on)))])
    torch.testing.assert_close(*results, atol=8 * torch.finfo(dtype).eps, rtol=2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("alibi", ["", "batch"])
@pytest.mark.parametrize("name", ["varlen", "varlen-uneven-sinks"])
def test_a_packed_window_of_the_diagonal_alone(name, alibi):
    run(replace(CASES[name], window=(0, 0), alibi=alibi), "npu", torch.bfloat16, "npu", may_decline=False)


@pytest.mark.parametrize("name", ["varlen-causal", "mask-large-blocks"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_deterministic_reaches_the_backward_operator_alone(name, deterministic):
    run(replace(CASES[name], deterministic=deterministic), "npu", torch.bfloat16, "npu", may_decline=False)
    switched = {name for name, arguments in MACHINE.calls if arguments.deterministic}
    assert switched == ({"npu_fusion_attention_grad"} if deterministic else set())
    assert not torch.are_deterministic_algorithms_enabled()


def test_dropout_on_the_diagonal_alone():
    """Each output is its own value or zero, so the values' gradient must be zero in the same places."""
    q, k, v = (torch.randn(40, 2, 16).to("npu").requires_grad_() for _ in "qkv")
    offsets = torch.tensor([0, 9, 40]).to("npu")
    out = fa.flash_attn_varlen_func(q, k, v, offsets, offsets, 31, 31, 0.5, window_size=(0, 0), backend="npu")
    out.backward(torch.ones_like(out))
    kept = out.detach().cpu() != 0
    assert 0.3 < kept.float().mean() < 0.7
    torch.testing.assert_close((out.cpu(), v.grad.cpu()), (v.cpu() * kept * 2, kept * 2.0))
