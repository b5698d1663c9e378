"""The torch backend's answers: on PyTorch's real CPU operators, and over stand-ins for its CUDA ones."""

from dataclasses import replace
from itertools import cycle

import pytest
import torch

from flash_attn_compat._backends.pytorch import attention, cudnn, pieces
from flash_attn_compat._core.attention.op import ATTENTION
from flash_attn_compat._core.attention.request import Request
from tests.support.attention import CASES, MASK_CASES, random_case, run

SERVED = {
    name: c
    for name, c in CASES.items()
    if not (c.softcap or c.dropout or c.quantized or c.descales or c.sparse or c.qv)
}
QUICK = {name: case for name, case in SERVED.items() if name != "causal-long"}
MASKED = {name: c for name, c in MASK_CASES.items() if not (c.dropout or c.quantized or c.sparse or c.qv)}
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def check(case, machine, dtype):
    if machine == "other":
        run(replace(case, sinks=False), "torch", dtype, backward=False, lse=False, may_decline=False)
    elif machine == "mps":  # each of the three has a route of its own
        run(case, "torch", dtype, may_decline=False)
        for backward in {False, case.differentiable}:
            run(case, "torch", dtype, backward=backward, lse=False, may_decline=False)
    else:
        run(case, "torch", dtype, may_decline=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", SERVED)
def test_cpu(name, dtype):
    run(SERVED[name], "torch", dtype, may_decline=False)


@pytest.mark.parametrize(
    ("machine", "dtype"),
    [("a100", torch.bfloat16), ("t4", torch.float16), ("mps", torch.bfloat16)],
    indirect=["machine"],
    ids=str,
)
@pytest.mark.parametrize("name", QUICK)
def test_accelerators(name, machine, dtype):
    check(QUICK[name], machine, dtype)


@pytest.mark.parametrize("machine", ["cpu", "a100", "t4", "rocm", "mps", "other"], indirect=True)
@pytest.mark.parametrize("seed", range(24))
def test_random_calls(seed, machine):
    case = replace(random_case(seed), softcap=0.0, dropout=0.0, quantized="", sparse="", qv=False, descales=False)
    check(case, machine, DTYPES[seed % 3])


@pytest.mark.parametrize(
    ("name", "machine", "dtype"),
    list(zip(MASKED, cycle(["cpu", "t4", "mps", "other", "rocm"]), cycle(DTYPES))),
    indirect=["machine"],
    ids=str,
)
def test_masks(name, machine, dtype):
    check(replace(MASKED[name], softcap=0.0), machine, dtype)


@pytest.mark.parametrize("machine", ["cpu", "a100", "t4"], indirect=True)
@pytest.mark.parametrize("name", QUICK)
def test_without_the_lse(name, machine):
    run(QUICK[name], "torch", torch.float16, backward=False, lse=False, may_decline=False)


@pytest.mark.parametrize("machine", ["h100", "rocm", "rocm6", "xpu"], indirect=True)
@pytest.mark.parametrize(
    "name",
    ["gqa", "mqa", "head-dim-40", "one-query", "sinks", "scale-negative", "strides-sliced", "strides-heads_first"],
)
def test_plain_calls_on_the_kernels_that_sdpa_chooses(name, machine, monkeypatch):
    monkeypatch.setattr(cudnn, "PAYS_OFF", 0)
    run(CASES[name], "torch", torch.bfloat16, may_decline=False)
    run(CASES[name], "torch", torch.float16, backward=False, lse=False, may_decline=False)


@pytest.mark.parametrize("machine", ["rocm6"], indirect=True)
@pytest.mark.parametrize("name", ["plain", "varlen-uneven-sinks"])
def test_an_lse_in_base_2(name, machine):
    run(CASES[name], "torch", torch.float32, may_decline=False)


@pytest.mark.parametrize("machine", ["a100"], indirect=True)
@pytest.mark.parametrize("name", ["decode-pages-256", "varlen-pages-256"])
@pytest.mark.parametrize(("lse", "sinks"), [(True, False), (False, True), (False, False)])
def test_the_paged_kernels_lse_is_never_relied_on(name, lse, sinks, machine):
    run(replace(CASES[name], sinks=sinks), "torch", torch.float16, lse=lse, may_decline=False)


@pytest.mark.parametrize("machine", ["cpu", "mps", "other"], indirect=True)
@pytest.mark.parametrize(
    "name", ["plain", "causal-more-queries", "alibi-causal", "varlen-uneven-window", "all-masks-varlen"]
)
def test_small_pieces(name, machine, monkeypatch):
    for module in attention, pieces:
        monkeypatch.setattr(module, "MAX_SCORES", 5000)
        monkeypatch.setattr(module, "MAX_BATCH", 1)
    check((CASES | MASKED)[name], machine, torch.float32)


def indices(*values):
    return torch.tensor(values, dtype=torch.int32)


PACKED = {"cu_seqlens_q": indices(0, 30, 45), "cu_seqlens_k": indices(0, 20, 70)}
# What only the FlashAttention-3 signatures can ask: the leading axes of q and k, and the options.
BEYOND_FA2 = {
    "chunks": ((2, 150), (2, 140), {"attention_chunk": 48}),
    "causal-chunks": ((2, 40), (2, 90), {"attention_chunk": 64, "window_right": 0, "window_left": 20}),
    "seqused-dense": ((2, 40), (2, 50), {"seqused_q": indices(7, 40), "seqused_k": indices(50, 3), "window_right": 0}),
    "seqused-packed": ((50,), (70,), {**PACKED, "seqused_q": indices(30, 4), "window_right": 0}),
    "seqused-k": ((50,), (70,), {**PACKED, "seqused_k": indices(9, 41), "window_right": 0}),
    "packed-q": ((50,), (2, 25), {"cu_seqlens_q": PACKED["cu_seqlens_q"], "window_right": 0}),
    "packed-k": ((2, 25), (75,), {"cu_seqlens_k": PACKED["cu_seqlens_k"], "window_right": 0}),
    "late-offsets": (
        (50,),
        (70,),
        {"cu_seqlens_q": indices(4, 30, 45), "cu_seqlens_k": indices(9, 20, 70), "window_right": 0},
    ),
    "one-or-no-query": ((2,), (70,), {**PACKED, "cu_seqlens_q": indices(0, 0, 1), "max_seqlen_q": 1}),
}


@pytest.mark.parametrize("machine", ["cpu", "a100", "t4"], indirect=True)
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", BEYOND_FA2)
def test_layouts_beyond_fa2_agree_with_vanilla(name, backward, machine):
    q_axes, k_axes, options = BEYOND_FA2[name]
    torch.manual_seed(0)
    shapes = (*q_axes, 4, 16), (*k_axes, 2, 16), (*k_axes, 2, 16)
    inputs = [torch.randn(shape).half().requires_grad_(backward) for shape in shapes]
    request = Request.of(*inputs, s_aux=torch.randn(4), softmax_scale=0.25, needs_lse=True, **options)
    dout, results = torch.randn(shapes[0]).half(), []
    for backend in "torch", "vanilla":
        out, lse, _ = ATTENTION.run(request._replace(backend=backend))
        results.append([out, lse, *(torch.autograd.grad(out, inputs, dout) if backward else ())])
    torch.testing.assert_close(*results, atol=4e-3, rtol=4e-3)
