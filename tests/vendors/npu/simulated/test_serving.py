"""The forms that serving engines use, and both sides of each limit on reading a cache in place."""

from dataclasses import replace

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat._backends.npu import infer, packed
from flash_attn_compat._core.attention.request import Request
from tests.support.attention import CASES, Case, prepare, random_case, run
from tests.vendors.npu.simulation.machine import MACHINE

DECODE = Case("cache", ((1, 40), (1, 7)), heads=(2, 1), head_dim=16)
PAGED = replace(DECODE, page_size=16)
PREFILL = Case("varlen", ((20, 150), (1, 33), (7, 7)), heads=(4, 2), head_dim=128, page_size=16, causal=True)
MLA = replace(CASES["decode-qv"], page_size=64)
WINDOWED = replace(CASES["decode-freed-pages"], window=(20, 0), sinks=True)


def route(case, **options):
    """Checks the result, and gives the layout in which the cache was read in place, or "gathered"."""
    MACHINE.forget()
    run(case, "npu", torch.float16, "npu", may_decline=False, **options)
    (found,) = {a.input_layout if "infer" in name else "gathered" for name, a in MACHINE.calls}
    return found


def one(queries, keys):
    return {"lengths": ((queries, keys),)}


LIMITS = {
    "keys of a row": (DECODE, one(1, 262144 - 11), one(1, 262144 - 10)),  # a case's rows have 11 spare slots
    "paged keys": (replace(DECODE, page_size=512), one(1, 262144), one(1, 262145)),
    "page size": (DECODE, {"page_size": 512}, {"page_size": 528}),
    "page alignment": (DECODE, {"page_size": 48}, {"page_size": 40}),
    "page alignment with several queries": (replace(DECODE, **one(2, 40)), {"page_size": 128}, {"page_size": 64}),
    "page alignment of int8": (replace(DECODE, head_dim=32, quantized="int8"), {"page_size": 32}, {"page_size": 48}),
    "head_dim alignment": (DECODE, {"head_dim": 48}, {"head_dim": 40}),
    "head_dim alignment of int8": (replace(DECODE, quantized="int8"), {"head_dim": 32}, {"head_dim": 48}),
    "head_dim alignment of int4": (replace(DECODE, quantized="int4"), {"head_dim": 64}, {"head_dim": 32}),
    "head_dim": (DECODE, {"head_dim": 512}, {"head_dim": 528}),
    "head_dim_v": (DECODE, {"head_dim_v": 16}, {"head_dim_v": 32}),
    "quantised queries": (replace(DECODE, head_dim=32, quantized="int8"), one(1, 40), one(2, 40)),
    "GQA group": (DECODE, {"heads": (64, 1)}, {"heads": (65, 1)}),
    "row width": (replace(PAGED, head_dim=512, **one(1, 3)), {"heads": (127, 127)}, {"heads": (128, 128)}),
    "left padding": (PAGED, {}, {"leftpad": True}),
    "TND window": (replace(DECODE, window=(20, 0), head_dim=64), {"page_size": 16}, {}),
    "TND window's head_dim": (replace(PAGED, window=(20, 0)), {"head_dim": 256}, {"head_dim": 96}),
    "window from a page's start": (PAGED, {"window": (23, 0)}, {"window": (22, 0)}),
    "TND page size": (PREFILL, {"page_size": 1024}, {"page_size": 1040}),
    "TND page alignment": (PREFILL, {"page_size": 48}, {"page_size": 40}),
    "TND head_dim": (PREFILL, {"head_dim": 64}, {"head_dim": 96}),
    "TND head_dim_v": (replace(PREFILL, head_dim=192), {"head_dim_v": 128}, {}),
    "TND GQA group": (PREFILL, {"heads": (64, 1)}, {"heads": (65, 1)}),
    "TND mask": (PREFILL, {"window": (9, 0)}, {"causal": False}),
    "MLA heads": (MLA, {"heads": (128, 1)}, {"heads": (129, 1)}),
    "MLA key heads": (MLA, {"heads": (20, 1)}, {"heads": (20, 2)}),
    "MLA queries": (replace(MLA, causal=True), one(16, 70), one(17, 70)),
    "MLA window": (MLA, {}, {"window": (20, 0)}),
    "MLA rope": (MLA, {"head_dim": 64}, {"head_dim": 32}),
}


@pytest.mark.parametrize("limit", LIMITS)
def test_both_sides_of_a_limit(limit):
    case, within, beyond = LIMITS[limit]
    assert route(replace(case, **within)) == ("TND" if limit[:3] in ("TND", "MLA") else "BSH")
    assert route(replace(case, **beyond)) == "gathered"


@pytest.mark.parametrize(
    ("module", "limit", "case", "size"),
    [(infer, "_MAX_BATCH", DECODE, 2), (packed, "_MAX_SEQUENCES", PREFILL, 3), (packed, "_MAX_TOKENS", PREFILL, 28)],
)
def test_both_sides_of_a_limit_that_is_lowered_to_be_reached(monkeypatch, module, limit, case, size):
    monkeypatch.setattr(module, limit, size)
    assert route(case) != "gathered"
    monkeypatch.setattr(module, limit, size - 1)
    assert route(case) == "gathered"


@pytest.mark.parametrize(("pages", "taken"), [(2**14 - 1, True), (2**14, False)])
def test_both_sides_of_the_element_count(pages, taken):
    q, pool = (torch.empty(*shape, 8, 128, dtype=torch.float16, device="meta") for shape in ((1, 1), (pages, 128)))
    assert infer.takes_tensors(Request.of(q, pool, pool, block_table=torch.zeros(1, 1))) == taken


@pytest.mark.parametrize(
    ("case", "cann", "expected"),
    [
        (PREFILL, "8.5.0", "TND"),
        (PREFILL, "8.3.RC1", "gathered"),
        (replace(PREFILL, window=(30, 0), sinks=True, freed_pages=True), "8.5.0", "TND"),
        (replace(PREFILL, window=(30, 0), page_size=128, freed_pages=True), "8.3.RC1", "BSH"),
        (WINDOWED, "8.5.0", "TND"),
        (WINDOWED, "8.3.RC1", "gathered"),
        (replace(WINDOWED, head_dim=256), "8.5.0", "gathered"),
        (replace(WINDOWED, page_size=128, quantized="int8", granularity="channel"), "9.0.0", "gathered"),
        (MLA, "9.0.0", "TND"),
        (MLA, "8.5.0", "gathered"),  # for the LSE
    ],
)
def test_by_release_of_cann(boot, case, cann, expected):
    boot(cann=cann)
    assert route(case) == expected


def test_a_release_that_would_size_the_output_by_q(boot):
    boot(release="2.7.1")
    assert route(PREFILL) == "TND"
    assert route(replace(PREFILL, head_dim=192, head_dim_v=128)) == "gathered"


def test_the_950_takes_pages_with_one_head_size(boot):
    boot("950")
    assert route(PREFILL) == "TND"
    assert route(replace(PREFILL, head_dim=192, head_dim_v=128)) == "gathered"


@pytest.mark.parametrize("head_dim", [96, 128, 256])
@pytest.mark.parametrize("quantized", ["", "int8"])
def test_a_window_of_over_512_keys_loses_none(head_dim, quantized):
    case = replace(DECODE, **one(1, 1500), head_dim=head_dim, page_size=128, window=(1023, 0), quantized=quantized)
    if route(case) != "gathered":
        ((_, a),) = MACHINE.calls
        assert (a.input_layout, a.sparse_mode, a.pre_tokens, a.next_tokens) == ("TND", 4, 1023, 0)


@pytest.mark.parametrize("size", [1e-3, 1e-5])
def test_scales_below_the_range_of_fp16(size):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(2, 1, 2, 32).half(), torch.randn(2, 2, 40, 2, 32) * size
    (k, k_scale), (v, v_scale) = (fa.quantize_kv(x, "int8", "channel") for x in (k, v * (1e-3 / size)))
    call = {"q": q * 30, "k_cache": k, "v_cache": v, "k_scale": k_scale, "v_scale": v_scale}
    got = fa.flash_attn_with_kvcache(**{name: x.to("npu") for name, x in call.items()}, softmax_scale=0.01 / size)
    want = fa.flash_attn_with_kvcache(**call, softmax_scale=0.01 / size, backend="vanilla")
    assert MACHINE.operators == ["npu_fused_infer_attention_score"]
    torch.testing.assert_close(got.cpu(), want, rtol=0, atol=2**-9 * float(want.abs().max()))


@pytest.mark.parametrize(
    ("kind", "page_size", "granularity", "advice"),
    [
        ("fp8", 0, "token", "tensor, head or channel, or for each token across all heads"),
        ("fp8", 64, "token", "tensor, head or channel, or for each token across all heads"),
        ("int4", 64, "token", "tensor, head or channel"),
        ("int4", 0, "token", None),
        ("fp8", 64, "head", None),
    ],
)
def test_explain_names_the_scales_that_are_read_in_place(boot, kind, page_size, granularity, advice):
    boot("950")
    case = replace(DECODE, heads=(4, 2), head_dim=64, quantized=kind, page_size=page_size, granularity=granularity)
    call, kwargs = prepare(case, torch.float16, "npu")
    details = fa.explain(call.fn, **kwargs).details
    assert details[0].endswith(advice) if advice else not details
    assert route(case) == ("gathered" if advice else "BSH")


def test_a_window_reads_only_its_pages():
    route(WINDOWED)
    assert MACHINE.calls[0][1].actual_seq_lengths_kv == [300 - 272, 1, 77 - 48]


def test_mla_reads_its_two_caches_in_place(boot):
    boot(cann="8.5.0")
    call, kwargs = prepare(MLA, torch.bfloat16, "npu", lse=False)
    call.fn(**kwargs)
    ((_, a),) = MACHINE.calls
    assert (a.key.data_ptr(), a.key_rope.data_ptr()) == (kwargs["v_cache"].data_ptr(), kwargs["k_cache"].data_ptr())


@pytest.mark.parametrize("shared", [True, False])
def test_mla_with_one_cache_of_576_channels(shared):
    q, cache, other = torch.randn(2, 2, 16, 576).half(), *torch.randn(2, 40, 64, 1, 576).half()
    indices = {"cache_seqlens": torch.tensor([100, 9]), "block_table": torch.tensor([[7, 2], [30, -1]])}
    outs = []
    for backend, on in ("npu", "npu"), ("vanilla", "cpu"):
        k, options = cache.to(on), {name: x.to(on) for name, x in indices.items()}
        v = (k if shared else other.to(on))[..., :512]
        outs.append(fa.flash_attn_with_kvcache(q.to(on), k, v, **options, causal=True, backend=backend).cpu())
    torch.testing.assert_close(*outs, atol=2e-3, rtol=2e-3)
    ((name, a),) = MACHINE.calls
    assert a.key.shape == (3, 64, 512) if shared else name == "npu_fusion_attention"
    assert not MACHINE.index_copies


@pytest.mark.parametrize(("cann", "channels"), [("8.5.0", 128), ("8.3.RC1", 192)])
def test_mla_prefill_pads_no_values(boot, cann, channels):
    boot(cann=cann)
    route(CASES["head-dim-v-smaller"])
    assert [a.value.shape[-1] for _, a in MACHINE.calls] == [channels] * 2


@pytest.mark.parametrize("seed", range(60))
def test_the_310p(boot, seed):
    boot("310P")
    case = replace(
        random_case(seed), softcap=0.0, alibi="", sinks=False, dropout=0.0, sparse="", chunk=0, qv=False,
        descales=False
    )  # fmt: skip
    case = replace(case, quantized=case.quantized and "int8")
    if case.layout == "dense":
        case = replace(case, lengths=tuple((keys, keys) for _, keys in case.lengths))
    elif case.layout == "cache" or case.page_size:
        case = replace(case, lengths=tuple((1, keys) for _, keys in case.lengths), unused_queries=0)
    run(case, "npu", torch.float16, "npu", backward=False, lse=False, may_decline=False)


def test_the_310p_with_products_beyond_fp16(boot):
    boot("310P")
    q, k = (
        torch.full((1, 1, 1, 256), 20.0).half(),
        torch.tensor([20.0, 19.0]).half().view(1, 2, 1, 1).repeat(1, 1, 1, 256),
    )
    assert fa.flash_attn_func(q.to("npu"), k.to("npu"), k.to("npu"), backend="npu").cpu().unique().tolist() == [20]


def test_the_310p_takes_128_sequences_a_call(boot):
    boot("310P")
    run(replace(DECODE, lengths=((1, 2),) * 129), "npu", torch.float16, "npu", lse=False, may_decline=False)
    assert [len(a.query) for _, a in MACHINE.calls] == [128, 1]


@pytest.mark.parametrize(
    ("axis", "limit", "causal"), [(1, 65535, False), (1, 16384, True), (2, 256, False), (3, 512, False)]
)
def test_both_sides_of_a_limit_of_the_310p(boot, axis, limit, causal):
    boot("310P")
    for size, backend in (limit, "npu"), (limit + 1, "vanilla"):
        x = torch.zeros([size if each == axis else 1 for each in range(4)], dtype=torch.float16).to("npu")
        assert fa.explain(fa.flash_attn_func, x, x, x, causal=causal).backend == backend
