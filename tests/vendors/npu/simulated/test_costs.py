"""What a step of decoding or training costs beside its fused operator: waits, hidden copies and slow cores."""

from dataclasses import replace

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat import fa3
from flash_attn_compat._backends.npu import operators
from flash_attn_compat._core.attention.indexing import put, take
from tests.support.attention import CASES, prepare
from tests.vendors.npu.simulation.machine import MACHINE

PAGES, PAGE_SIZE, HEADS, DIM = 128, 128, 2, 64
CACHE_ELEMENTS = PAGES * PAGE_SIZE * HEADS * DIM


def on_device(call):
    return {name: x.to("npu") if torch.is_tensor(x) else x for name, x in call.items()}


def decoding_step(new=1, form=(), paged=True):
    call = {name: torch.randn(2, new, heads, DIM).half() for name, heads in (("q", 4), ("k", HEADS), ("v", HEADS))}
    call |= {"cache_seqlens": torch.tensor([130, 7]), "causal": True}
    call |= {"rotary_cos": torch.rand(256, 16).half(), "rotary_sin": torch.rand(256, 16).half()}
    for name in "kv":
        call[f"{name}_cache"] = cache = torch.ones(*((PAGES, PAGE_SIZE) if paged else (2, 8192)), HEADS, DIM).half()
        if form:
            call[f"{name}_cache"], call[f"{name}_scale"] = fa.quantize_kv(cache, *form)
    return call | ({"block_table": torch.tensor([[5, 3], [100, -1]])} if paged else {})


def counted(function, **call):
    operators.compressed_mask(torch.device("npu:0"))  # made once for all calls
    MACHINE.forget()
    return function(**call, backend="npu")


def hidden_costs():
    return MACHINE.blocking_uploads, MACHINE.index_copies, MACHINE.aicpu


@pytest.mark.parametrize("paged", [True, False])
@pytest.mark.parametrize("new", [1, 3])
@pytest.mark.parametrize("form", [(), ("int8", "channel"), ("int8", "token"), ("int4", "head")], ids=str)
def test_a_step_of_decoding(form, new, paged):
    call = decoding_step(new, form, paged)
    moved = on_device(call)
    out = counted(fa.flash_attn_with_kvcache, **moved)
    assert MACHINE.host_reads == 1 and hidden_costs() == (0, 0, [])
    # A call that gathers takes memory for the keys in use. Either is far below one byte for each element of a cache.
    in_place = MACHINE.operators == ["npu_fused_infer_attention_score"] and "token" not in form
    assert MACHINE.allocated < (new * 64 * 1024 if in_place else CACHE_ELEMENTS // 2)
    want = fa.flash_attn_with_kvcache(**call, backend="vanilla")
    torch.testing.assert_close(out.cpu(), want, atol=2e-3, rtol=2e-3)
    for name in call.keys() & {"k_cache", "v_cache", "k_scale", "v_scale"}:
        assert torch.equal(moved[name].cpu(), call[name])


def test_scales_stored_head_by_head_are_read_in_place():
    call = on_device(decoding_step(form=("int8", "token")))
    for name in "k_scale", "v_scale":
        call[name] = call[name].transpose(1, 2).contiguous().transpose(1, 2)
    counted(fa.flash_attn_with_kvcache, **call)
    assert MACHINE.calls[0][1].key_antiquant_scale.data_ptr() == call["k_scale"].data_ptr()
    assert hidden_costs() == (0, 0, []) and MACHINE.allocated < 64 * 1024


@pytest.mark.parametrize("layout", ["interleaved", "heads first"])
def test_a_strided_cache_is_not_copied(layout):
    call = decoding_step()
    moved = on_device(call)
    if layout == "interleaved":
        moved["k_cache"], moved["v_cache"] = torch.stack([moved["k_cache"], moved["v_cache"]], 2).unbind(2)
    else:
        moved |= {name: moved[name].transpose(1, 2).contiguous().transpose(1, 2) for name in ("k_cache", "v_cache")}
    out = counted(fa.flash_attn_with_kvcache, **moved)
    assert hidden_costs() == (0, 0, []) and MACHINE.allocated < CACHE_ELEMENTS // 4
    torch.testing.assert_close(out.cpu(), fa.flash_attn_with_kvcache(**call), atol=2e-3, rtol=2e-3)
    assert torch.equal(moved["v_cache"].cpu(), call["v_cache"])


@pytest.mark.parametrize("seed", range(40))
def test_indexing_any_view(seed):
    def view(x):
        torch.manual_seed(seed)
        x = x.permute(*torch.randperm(4).tolist()) if seed % 2 else x
        return x[tuple(slice(start, None, step + 1) for start, step in torch.randint(2, (4, 2)).tolist())]

    whole = torch.randn(6, 5, 3, 8)
    moved = whole.to("npu")
    index = (torch.tensor([[0], [-1]]) % len(view(whole)))[: len(view(whole))], torch.arange(view(whole).shape[1])
    index_there = tuple(x.int().to("npu") for x in index)
    values = take(view(moved), index_there)
    assert torch.equal(values.cpu(), view(whole)[index])
    put(view(moved), index_there, values + 1)
    view(whole)[index] += 1
    assert torch.equal(moved.cpu(), whole) and (MACHINE.index_copies, MACHINE.aicpu) == (0, [])


@pytest.mark.parametrize("lengths", [130, [130, 7]], ids=str)
@pytest.mark.parametrize("paged", [True, False])
@pytest.mark.parametrize("form", [(), ("int8", "token"), ("int4", "head")], ids=str)
def test_with_lengths_from_the_host_nothing_is_downloaded(lengths, paged, form):
    call = decoding_step(form=form, paged=paged) | {"cache_seqlens": lengths}
    call |= {"block_table": torch.tensor([[5, 3, -1], [100, 9, 10**6]])} if paged else {}
    out = counted(fa.flash_attn_with_kvcache, **on_device(call))
    assert MACHINE.host_reads == MACHINE.blocking_uploads == 0
    torch.testing.assert_close(out.cpu(), fa.flash_attn_with_kvcache(**call), atol=2e-3, rtol=2e-3)


def test_a_refilled_tensor_of_lengths_is_read_again():
    call = on_device(decoding_step())
    for step in range(2):
        counted(fa.flash_attn_with_kvcache, **call)
        assert MACHINE.calls[0][1].actual_seq_lengths_kv == [131 + step, 8 + step]
        call["cache_seqlens"] += 1


def test_a_packed_append_downloads_once():
    call = decoding_step(new=2)
    call |= {name: call[name].flatten(0, 1) for name in "qkv"}
    call |= {"cu_seqlens_q": torch.tensor([0, 3, 4]), "cu_seqlens_k_new": torch.tensor([0, 3, 4]), "max_seqlen_q": 3}
    call["page_table"] = call.pop("block_table")
    out = counted(fa3.flash_attn_with_kvcache, **on_device(call))
    assert MACHINE.host_reads == 1 and hidden_costs() == (0, 0, [])
    torch.testing.assert_close(out.cpu(), fa3.flash_attn_with_kvcache(**call), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    ("case", "host_reads"),
    [
        (CASES["causal"], 0),
        (CASES["causal-more-queries"], 0),
        (CASES["mask-large-blocks"], 0),
        (CASES["varlen-causal"], 1),
        (CASES["varlen-uneven-sinks"], 1),
        (CASES["indices-varlen"], 1),
        (replace(CASES["varlen-alibi"], lengths=((9, 9), (0, 0), (4, 4))), 1),
    ],
)
def test_a_step_of_training(case, host_reads):
    call, kwargs = prepare(case, torch.bfloat16, "npu", backward=True, lse=False)
    out = counted(call.fn, **kwargs)
    out.backward(torch.ones_like(out))
    assert (MACHINE.host_reads, MACHINE.blocking_uploads, MACHINE.aicpu) == (host_reads, 0, [])
    assert MACHINE.index_copies <= 2 * out.nbytes // case.head_dim * 4  # only the LSE, which lies head by head


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("decode-append", "reads cache_seqlens on the host, which a graph cannot capture"),
        ("varlen", "reads cu_seqlens_q and cu_seqlens_k on the host"),
        ("causal-more-queries", "uploads indices"),
    ],
)
def test_what_a_graph_cannot_capture_says_so(monkeypatch, name, message):
    call, kwargs = prepare(CASES[name], torch.bfloat16, "npu", lse=False)
    monkeypatch.setattr(MACHINE, "capturing", True)
    with pytest.raises(RuntimeError, match=message):
        call.fn(**kwargs)
    assert not MACHINE.calls


def test_a_dense_call_can_be_captured_once_it_has_run(monkeypatch):
    call, kwargs = prepare(CASES["causal"], torch.bfloat16, "npu", lse=False)
    want = call.fn(**kwargs)
    monkeypatch.setattr(MACHINE, "capturing", True)
    assert torch.equal(call.fn(**kwargs).cpu(), want.cpu())
