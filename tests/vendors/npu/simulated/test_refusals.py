from dataclasses import replace

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat._core.dispatch import router
from tests.support.attention import CASES, MASK_CASES, Case, prepare, run
from tests.vendors.npu.simulation.machine import MACHINE

DROPOUT = {"dropout_p": 0.1}


@pytest.mark.parametrize(
    ("case", "options", "stack", "reason"),
    [
        (CASES["softcap"], {}, {}, "softcap is not supported by npu_fusion_attention"),
        (CASES["dropout"], {}, {}, "returning the dropout mask is not supported"),
        (CASES["decode-qv"], {}, {"cann": "8.3.RC1"}, "head_dim with qv is 576; npu_fusion_attention takes at"),
        (replace(CASES["decode"], head_dim=784), {}, {}, "head_dim is 784; npu_fusion_attention takes at most 768"),
        (CASES["decode"], {}, {"chip": "310P"}, "torch.bfloat16 is not supported on the 310P"),
        (CASES["plain"], {}, {"chip": "310P"}, "the backward pass is not supported on the 310P"),
        (CASES["chunked-prefill"], {}, {"chip": "310P"}, "causal and window_size need one query, or as many"),
        (Case(head_dim=520), {}, {}, "head_dim is 520; npu_fusion_attention takes at most 512"),
        (Case(heads=(257, 1), head_dim=1), {}, {}, "the number of heads is 257"),
        (CASES["decode-fp8-token"], {}, {"chip": "A3"}, "an fp8 cache needs an Ascend 950, and this is the A3"),
        (CASES["mask-plain"], DROPOUT, {}, "dropout is not supported with block_indices, block_mask"),
        (
            MASK_CASES["tree"],
            DROPOUT,
            {},
            "dropout is not supported with block_indices, block_mask",
        ),
        (MASK_CASES["attn-bias-hqk"], {}, {}, "the gradient of attn_bias is not supported by npu_fusion_attention"),
        (MASK_CASES["attn-mask-decode"], {}, {"chip": "310P"}, "attn_mask is not supported on the 310P"),
        (CASES["varlen-alibi"], DROPOUT, {}, "dropout is not supported with alibi_slopes, unless"),
        (CASES["alibi"], DROPOUT, {"chip": "950"}, "dropout is not supported with alibi_slopes on the 950"),
        (Case("varlen", ((1, 1),) * 1025, head_dim=1), DROPOUT, {}, "more than 1024 sequences"),
    ],
)
def test_reason(boot, case, options, stack, reason):
    boot(**stack)
    call, kwargs = prepare(case, torch.bfloat16, "npu", backward=case.differentiable, lse=False)
    route = fa.explain(call.fn, **kwargs, **options)
    assert route.backend == "vanilla" and reason in "; ".join(route.declined["npu"])
    with pytest.raises(NotImplementedError, match=reason):
        call.fn(**kwargs, **options, backend="npu")


@pytest.mark.parametrize("name", ["softcap", "varlen-everything", "decode-features", "mask-features"])
def test_vanilla_serves_on_the_device(monkeypatch, name):
    monkeypatch.setattr(router, "_warned", set())
    with pytest.warns(RuntimeWarning, match="npu: softcap is not supported"):
        run(CASES[name], None, torch.bfloat16, "npu", may_decline=False)
    assert not MACHINE.calls


@pytest.mark.parametrize(
    ("name", "argument", "index", "value"),
    [
        ("varlen", "cu_seqlens_q", 0, -1),
        ("varlen", "cu_seqlens_k", 2, 5),
        ("varlen", "cu_seqlens_k", -1, 10**6),
        ("varlen", "cu_seqlens_q", 3, 240),
        ("decode", "cache_seqlens", 1, -1),
        ("decode-append", "cache_seqlens", 0, 311),
        ("decode-rows", "cache_batch_idx", 2, 99),
        ("decode-leftpad", "cache_leftpad", 0, 10**4),
        ("decode-pages-128", "block_table", (0, 2), -1),
        ("indices-varlen-pages", "block_table", (0, 0), 10**4),
    ],
)
def test_bad_index_gives_the_common_error_before_any_operator(name, argument, index, value):
    messages = []
    for backend, device in ("vanilla", "cpu"), ("npu", "npu"):
        call, kwargs = prepare(replace(CASES[name], head_dim=16), torch.bfloat16, device)
        kwargs[argument][index] = value
        with pytest.raises(ValueError) as error:
            call.fn(**kwargs, backend=backend)
        messages.append(str(error.value))
    assert messages[0] == messages[1] and not MACHINE.calls
