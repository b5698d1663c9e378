"""The real torch_npu binary checks every call, picks its kernel and shapes its results. The values are simulated."""

from dataclasses import replace

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat._backends.npu.vendor import stack
from flash_attn_compat._core.delta_rule.op import DELTA_RULE
from flash_attn_compat._core.dispatch import first_use, torch_private
from flash_attn_compat.linear import fused_recurrent_gated_delta_rule
from tests.support.attention import CASES, MASK_CASES, prepare, run
from tests.support.delta_rule import cases as linear
from tests.vendors.npu.simulation.machine import MACHINE, bind

A5 = MACHINE.chip == "950"
RECENT = MACHINE.has_cann(9, 0)  # else torch_npu 2.9.0 on CANN 8.5, with no block-sparse or chunk operator
BOTH = ["FlashAttentionScoreV4", "FlashAttentionScoreGradV4"]
DENSE = BOTH if A5 else ["FlashAttentionScore", "FlashAttentionScoreGrad"]
VARLEN = BOTH if A5 else ["FlashAttentionVarLenScore", "FlashAttentionUnpaddingScoreGrad"]
INFER = ["FusedInferAttentionScore"]
SPARSE, SPARSE_GRAD = ["BlockSparseAttention"], "BlockSparseAttentionGrad"
ROUTES = {
    "gqa": DENSE,
    "causal-more-queries": DENSE,
    "window-two-sided": DENSE,
    "head-dim-v-larger": DENSE,
    "head-dim-v-smaller": DENSE,
    "deterministic": DENSE,
    "qv": DENSE[:1],
    "strides-sliced": DENSE,
    "varlen-uneven-window": VARLEN,
    "varlen-uneven-sinks": VARLEN,
    "alibi": BOTH if A5 else [f"{name}V2" for name in DENSE],
    "varlen-alibi": BOTH if A5 else [f"{name}V2" for name in VARLEN],
    "alibi-causal": DENSE,
    "decode-append": INFER,
    "decode-rows": INFER,
    "decode-pages-16": INFER,
    "chunked-prefill-pages": INFER,
    "varlen-pages-256": INFER,
    "varlen-pages-16": INFER,
    "decode-freed-pages": INFER,
    "decode-qv": INFER if RECENT else VARLEN[:1],
    "decode-rotary": INFER,
    "decode-window": VARLEN[:1],
    "prefill-int4": VARLEN[:1],
    "decode-int8-token-pages": INFER,
    "decode-int4-channel": INFER,
    **({"decode-fp8-head-pages": INFER, "prefill-fp8": VARLEN[:1]} if A5 else {}),
    "mask-large-blocks-full": [*SPARSE, DENSE[1] if A5 else SPARSE_GRAD] if RECENT else DENSE,
    "mask-large-blocks": [*SPARSE, DENSE[0], *([] if A5 else [SPARSE_GRAD]), DENSE[1]] if RECENT else DENSE,
    "mask-odd-blocks": DENSE,
    "indices-varlen": DENSE,
    "indices-varlen-pages": DENSE[:1],
}


def chosen(shadow):
    """The kernels, without the version of the inference one, which follows the CANN release."""
    return [INFER[0] if INFER[0] in name else name.removeprefix("aclnn") for name in shadow.kernels]


def test_the_stack_is_detected():
    assert stack() == (None, MACHINE.chip, (9, 0) if RECENT else (8, 5))


@pytest.mark.parametrize("name", ROUTES)
def test_route(shadow, name):
    run(CASES[name], "npu", torch.bfloat16, "npu", may_decline=False)
    assert chosen(shadow) == ROUTES[name]


def test_mla_with_no_lse(shadow):
    run(CASES["decode-qv"], "npu", torch.bfloat16, "npu", lse=False, may_decline=False)
    assert chosen(shadow) == INFER


def test_deterministic_reaches_cann(shadow):
    run(CASES["deterministic"], "npu", torch.bfloat16, "npu", may_decline=False)
    run(CASES["gqa"], "npu", torch.bfloat16, "npu", may_decline=False)
    assert shadow.deterministic[1::2] == [1, 0]  # in the two backward passes


def test_deterministic_ends_with_the_call(shadow):
    """torch_npu passes a change on only when it launches an operator, and a collective may be what comes next."""
    call, kwargs = prepare(CASES["deterministic"], torch.bfloat16, "npu", backward=True, lse=False)
    out = call.fn(**kwargs)
    torch.autograd.grad(out, kwargs["q"], out.detach())
    assert (shadow.deterministic[-1], shadow.switch.value, shadow.hccl_switch.value) == (1, 0, 0)


def test_a_dense_call_stays_on_its_stream(shadow):
    run(CASES["causal"], "npu", torch.bfloat16, "npu", may_decline=False)
    before = shadow.stream_waits.value
    run(CASES["causal"], "npu", torch.bfloat16, "npu", may_decline=False)
    assert shadow.stream_waits.value == before
    operator, args, *_ = shadow.fused[0]
    operator(*args[:5])  # as its defaults have it
    assert shadow.stream_waits.value > before


@pytest.mark.parametrize("name", ["attn-mask-features", "attn-bias-decode", "key-ranges-varlen", "tree-append"])
def test_masks(shadow, name):
    run(replace(MASK_CASES[name], softcap=0.0), "npu", torch.bfloat16, "npu", may_decline=False)
    assert chosen(shadow) in (DENSE, DENSE[:1])


def test_the_first_use_check_finds_that_the_stubs_compute_nothing(monkeypatch):
    monkeypatch.setattr(first_use, "_failures", {})
    x = torch.ones(1, 1, 1, 16).to("npu")
    assert (
        "failed its first-use check: the output is wrong" in fa.explain(fa.flash_attn_func, x, x, x).declined["npu"][0]
    )


@pytest.mark.parametrize("name", ["chunked-prefill-pages", "decode-int8-token-pages", "varlen-uneven-sinks"])
def test_a_step_waits_for_the_device_once(shadow, monkeypatch, name):
    monkeypatch.setattr(torch_private, "has_dispatch_mode", lambda: 0)  # so that the shadow is no reason to trace
    call, kwargs = prepare(CASES[name], torch.bfloat16, "npu", CASES[name].differentiable, lse=False)
    assert fa.explain(call.fn, **kwargs).details == () and shadow.fused  # it has passed the first-use check
    before = shadow.waits.value
    out = call.fn(**kwargs)
    if out.requires_grad:
        torch.autograd.grad(out, kwargs["q"], out.detach())
    assert shadow.waits.value - before == 1


def test_compiled_graphs_leave_the_operators_out():
    for name in "forward", "backward", "append", DELTA_RULE.operator_name, DELTA_RULE.backward_name:
        assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.flash_attn_compat, name).default.tags


@pytest.mark.skipif(not RECENT, reason="no block-sparse operator")
def test_ragged_block_mask(shadow):
    run(replace(CASES["mask-varlen-full"], block=(128, 128)), "npu", torch.float16, "npu", may_decline=False)
    assert chosen(shadow)[:1] == SPARSE and shadow.fused[0][1][0].dim() == 3


@pytest.mark.parametrize("name", ["dropout", "varlen-dropout", "varlen-alibi", "window-two-sided"])
def test_backward_is_the_one_that_the_vendors_autograd_makes(shadow, name):
    call, kwargs = prepare(CASES[name], torch.bfloat16, "npu", backward=True, lse=False)
    out = call.fn(**kwargs | {"return_attn_probs": False})
    torch.autograd.grad(out, kwargs["q"], torch.ones_like(out))
    (operator, args, options, results), ours = shadow.fused

    torch.npu.default_generators[0].set_offset(results[5])
    leaves = [x.detach().requires_grad_() for x in args[:3]]
    out = operator(*leaves, *args[3:], **options)[0]
    torch.autograd.grad(out, leaves, torch.ones_like(out))
    theirs = shadow.fused[-1]

    assert ours[0] is theirs[0]
    ours_named, theirs_named = (vars(bind(call[0]._schema, call[1], call[2])) for call in (ours, theirs))
    ignored = {"softmax_max", "softmax_sum", "softmax_in"} | (
        set() if CASES[name].dropout else {"seed", "offset", "numels"}
    )
    for argument in ours_named.keys() - ignored:
        mine, vendors = (
            x.cpu().tolist() if torch.is_tensor(x) else x for x in (ours_named[argument], theirs_named[argument])
        )
        assert mine == vendors or not (mine or vendors), argument
    for mine, vendors in zip(ours[3][:3], theirs[3][:3], strict=True):
        torch.testing.assert_close(mine.cpu(), vendors.cpu(), atol=1e-4, rtol=2**-7)


def test_only_v1_draws_dropout_state_on_the_950(shadow):
    """Why dropout with ALiBi is declined there."""
    q, slopes = torch.ones(1, 4, 2, 16).to("npu"), torch.ones(2).to("npu")
    states = {torch.ops.npu.npu_fusion_attention_v2(q, q, q, 2, "BSND", keep_prob=0.5)[4:6] for _ in range(2)}
    assert len(states) == (1 if A5 else 2)
    route = fa.explain(fa.flash_attn_func, q, q, q, 0.5, alibi_slopes=slopes)
    assert route.backend == ("vanilla" if A5 else "npu")


@pytest.mark.parametrize("name", ["qwen_decode", "decode_varlen", *["qwen_prefill", "varlen_empty"] * RECENT])
def test_delta_rule(shadow, name):
    linear.run(next(case for case in linear.CASES if case.name == name), "npu", torch.bfloat16, "npu")
    assert chosen(shadow) == ["RecurrentGatedDeltaRule" if "decode" in name and not A5 else "ChunkGatedDeltaRule"]


@pytest.mark.parametrize(("dtype", "offsets"), [(torch.float32, [0, 1, 1, 2]), (torch.bfloat16, [0, 1, 2])], ids=str)
def test_the_initial_state_is_not_written(shadow, dtype, offsets):
    q, k, v = (torch.randn(1, 2, 2, 16).bfloat16().to("npu") for _ in "qkv")
    g, beta = ((sign * torch.rand(1, 2, 2)).to("npu") for sign in (-1, 1))
    state = torch.randn(len(offsets) - 1, 2, 16, 16).to(dtype)
    moved, cu_seqlens = state.to("npu"), torch.tensor(offsets).to("npu")
    fused_recurrent_gated_delta_rule(q, k, v, g=g, beta=beta, initial_state=moved, cu_seqlens=cu_seqlens, backend="npu")
    assert torch.equal(moved.cpu(), state)
