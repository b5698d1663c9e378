"""Which operators a call takes, how often, and what else it costs. Time cannot be measured here, so these count."""

from dataclasses import replace

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat._backends.npu import operators, tiles
from flash_attn_compat._core.attention.arguments import make_request
from flash_attn_compat._core.attention.op import ATTENTION
from tests.support.attention import CASES, MASK_CASES, Case, prepare, run
from tests.vendors.npu.simulation.machine import MACHINE

FUSION, V2, INFER = "npu_fusion_attention", "npu_fusion_attention_v2", "npu_fused_infer_attention_score"
GRAD, SPARSE = "npu_fusion_attention_grad", "npu_block_sparse_attention"


def make(case, backward=False, dtype=torch.bfloat16):
    """Make the call as a user would, with no pin, and count from zero."""
    call, kwargs = prepare(case, dtype, "npu", backward, lse=False)
    MACHINE.forget()
    return call.fn(**kwargs)


@pytest.mark.parametrize(
    ("name", "expected", "host_reads"),
    [
        *((name, [FUSION], 0) for name in ("plain", "causal-more-queries", "window-two-sided", "sinks", "head-dim-7")),
        *((name, [FUSION], 1) for name in ("varlen", "varlen-uneven-window", "varlen-uneven-sinks", "varlen-pages-1")),
        *((name, [INFER], 1) for name in ("decode", "decode-rows", "decode-pages-16", "varlen-pages-256")),
        *((name, [FUSION], 1) for name in ("decode-window", "decode-leftpad", "prefill-int8", "indices-varlen-pages")),
        ("alibi", [V2], 0),
        ("varlen-alibi", [V2], 1),
        ("alibi-causal", [FUSION], 0),
        ("mask-large-blocks-full", [SPARSE], 0),
        ("mask-large-blocks", [SPARSE, FUSION], 0),
        ("mask-varlen", [FUSION], 1),
        ("indices-causal", [FUSION], 0),
    ],
)
def test_forward_cost(name, expected, host_reads):
    make(CASES[name])
    assert (MACHINE.operators, MACHINE.host_reads) == (expected, host_reads)
    assert not MACHINE.blocking_uploads


@pytest.mark.parametrize("name", ["causal", "varlen-causal", "decode", "decode-pages-128"])
def test_plain_calls_copy_no_keys(name):
    call, kwargs = prepare(CASES[name], torch.bfloat16, "npu", lse=False)
    call.fn(**kwargs)
    keys = kwargs[list(call.tensors)[1]].memory
    assert MACHINE.calls[0][1].key.data_ptr() == keys.data_ptr()


def test_the_compressed_mask_is_built_once():
    operators.compressed_mask.cache_clear()
    masks = []
    for name in "causal", "varlen-window", "chunked-prefill":
        with torch.inference_mode(not masks):
            make(CASES[name])
        masks.append(MACHINE.calls[0][1].atten_mask)
    assert masks[0] is masks[1] is masks[2]
    run(CASES["causal"], "npu", torch.float16, "npu", may_decline=False)  # made in inference mode, it still trains


@pytest.mark.parametrize("chip", ["910B", "A3", "950"])
@pytest.mark.parametrize("pages", ["", "-pages"])
@pytest.mark.parametrize("grain", ["channel", "token"])
@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_quantised_caches_stay_quantised_where_the_chip_allows(boot, kind, grain, pages, chip):
    boot(chip)
    make(CASES[f"decode-{kind}-{grain}{pages}"])
    gathered = kind == "int4" and pages and (grain == "token" or chip != "950")
    assert MACHINE.operators == [FUSION if gathered else INFER]


@pytest.mark.parametrize(
    ("kind", "page_size", "mode"), [("int4", 0, 1), ("fp8", 0, 1), ("fp8", 64, 4), ("int8", 32, 4)]
)
def test_one_scale_for_each_token(boot, kind, page_size, mode):
    boot("950")
    case = replace(CASES["decode"], heads=(4, 1), quantized=kind, page_size=page_size)
    run(case, "npu", torch.bfloat16, "npu", may_decline=False)
    assert MACHINE.operators == [INFER] and MACHINE.calls[0][1].key_antiquant_mode == mode


def test_too_many_sequences_are_split():
    lengths = tuple((1 + b % 2, 2) for b in range(1030))
    run(Case("varlen", lengths, heads=(1, 1), head_dim=8, causal=True), "npu", torch.float32, "npu", may_decline=False)
    assert MACHINE.operators == [FUSION, FUSION, GRAD, GRAD]


def test_too_many_tokens_are_split():
    case = Case("varlen", ((1, 600_000), (2, 500_000)), heads=(1, 1), head_dim=1)
    run(case, "npu", torch.float16, "npu", backward=False, may_decline=False)
    assert MACHINE.operators == [FUSION, FUSION]


def test_a_long_prefill_does_not_pad_the_decodes_beside_it():
    lengths = ((300, 330), *[(1, 140)] * 20)
    case = Case("varlen", lengths, heads=(2, 1), head_dim=16, page_size=128, causal=True)
    run(case, "npu", torch.bfloat16, "npu", may_decline=False)
    assert [(name, tuple(a.query.shape[:2])) for name, a in MACHINE.calls] == [(INFER, (1, 300)), (INFER, (20, 1))]


@pytest.mark.parametrize("sharing", ["block_table", "cache_batch_idx"])
def test_sequences_that_share_their_keys(sharing):
    q, (k, v) = torch.randn(3, 1, 2, 16).half(), torch.randn(2, 2, 128, 1, 16).half()
    index = torch.tensor([[1, 0]] * 3 if sharing == "block_table" else [1, 0, 1])
    lengths = torch.tensor([100, 128, 7])
    results = [
        fa.flash_attn_with_kvcache(
            q.to(on), k.to(on), v.to(on), cache_seqlens=lengths.to(on), **{sharing: index.to(on)}, backend=backend
        ).cpu()
        for backend, on in (("npu", "npu"), ("vanilla", "cpu"))
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "name", ["indices-varlen", "indices-window", "mask-varlen", "mask-large-blocks", "alibi-causal"]
)
def test_tiles_in_many_calls(monkeypatch, name):
    monkeypatch.setattr(tiles, "_CALL_BYTES", 2**16 if "indices" not in name else 2**21)
    run(CASES[name], "npu", torch.float16, "npu", may_decline=False)
    assert MACHINE.operators.count(FUSION) > 1


@pytest.mark.parametrize("sparse", ["indices", "mask"])
def test_sparse_memory_is_linear(monkeypatch, sparse):
    monkeypatch.setattr(tiles, "_CALL_BYTES", 2**20)
    out = make(Case(lengths=((2048, 2048),), heads=(2, 1), head_dim=4, causal=True, sparse=sparse), backward=True)
    out.backward(torch.ones_like(out))
    assert MACHINE.largest <= 2**20  # one bit for each score would be as much


@pytest.mark.parametrize("name", ["attn-mask-expanded", "attn-bias-padding", "key-ranges", "tree"])
def test_a_dense_call_with_a_mask_is_one_call_in_its_own_dtype(name):
    make(MASK_CASES[name])
    assert (MACHINE.operators, MACHINE.host_reads, MACHINE.blocking_uploads) == ([FUSION], 0, 0)
    assert MACHINE.calls[0][1].query.dtype == torch.bfloat16


@pytest.mark.parametrize("window", [(-1, -1), (100, 0)])
def test_an_expanded_mask_is_not_copied_whole(monkeypatch, window):
    monkeypatch.setattr(tiles, "_CALL_BYTES", 2**20)
    x, mask = torch.randn(1, 2048, 1, 4).half().to("npu"), (torch.rand(2048) < 0.5).to("npu").expand(1, 1, 2048, -1)
    MACHINE.forget()
    fa.flash_attn_func(x, x, x, window_size=window, attn_mask=mask, backend="npu")
    assert MACHINE.largest <= 2**20


def test_block_indices_read_only_their_blocks():
    make(replace(CASES["indices-pages"], lengths=((1, 5000),)))
    assert MACHINE.calls[0][1].key.shape[2] == 3 * 32


@pytest.mark.parametrize("block_size", [(128, 128), (48, 128), (32, 32)])
def test_no_future_key_leaks_through_a_diagonal_tile(block_size):
    q, k, v = torch.randn(3, 1, 300, 2, 128).bfloat16()
    mask = torch.ones(1, 1, *(-(-300 // size) for size in block_size), dtype=torch.bool).to("npu")
    outs = [
        fa.flash_attn_func(q.to("npu"), k.to("npu"), x.to("npu"), causal=True, block_mask=mask, block_size=block_size)
        for x in (v, v.index_fill(1, torch.arange(200, 300), 1000))
    ]
    assert torch.equal(*(out.cpu()[:, :200] for out in outs)) and outs[1].cpu()[:, 200:].min() > -1
    assert (SPARSE in MACHINE.operators) == (block_size[1] == 128)


@pytest.mark.parametrize("stack", [{"release": "2.7.1"}, {"cann": "8.5.0"}])
def test_block_mask_on_an_older_stack(boot, stack):
    boot(**stack)
    run(CASES["mask-large-blocks-full"], "npu", torch.bfloat16, "npu", may_decline=False)
    assert MACHINE.operators == [FUSION, GRAD]


@pytest.mark.parametrize("sparse", ["", "mask"])
def test_attention_chunk_and_used_lengths(sparse):
    tensors = dict(zip("qkv", torch.randn(3, 3, 400, 2, 64).half(), strict=True))
    tensors |= {"seqused_q": torch.tensor([400, 0, 90]), "seqused_k": torch.tensor([330, 9, 400])}
    tensors |= {"s_aux": torch.randn(2)} | ({"block_mask": torch.rand(1, 2, 4, 4) < 0.7} if sparse else {})
    options = {"attention_chunk": 300, "needs_lse": True, "block_size": 128 if sparse else None}
    got = ATTENTION.run(make_request(**{name: x.to("npu") for name, x in tensors.items()}, **options, backend="npu"))
    want = ATTENTION.run(make_request(**tensors, **options, backend="vanilla"))
    torch.testing.assert_close((got.out.cpu(), got.lse.cpu()), (want.out, want.lse), atol=2**-10, rtol=2**-10)


@pytest.mark.parametrize(("topk", "block_size"), [(0, 4), (1, 2**30), (9, 1)])
def test_extreme_block_indices(topk, block_size):
    qkv, indices = torch.randn(3, 2, 12, 2, 8), torch.randint(-1, 3, (2, 12, 1, topk))
    indices[:, ::5] = 2**40
    got, want = (
        fa.flash_attn_func(*qkv.to(on), block_indices=indices.to(on), block_size=block_size, backend=backend).cpu()
        for backend, on in (("npu", "npu"), ("vanilla", "cpu"))
    )
    torch.testing.assert_close(got, want)
