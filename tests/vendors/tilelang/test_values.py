"""The kernels' source, run on the CPU against the float64 oracle."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat._backends.tilelang import schedule
from flash_attn_compat._backends.tilelang.tiles import Tile
from flash_attn_compat.sparse import prepare_blocks
from tests.support.attention import CASES, prepare, random_case, run
from tests.support.attention.cases import CHUNKED, DECODE, RAGGED, UNEVEN, dense
from tests.vendors.tilelang.on_cpu import OnCpu, build

pytestmark = pytest.mark.usefixtures("on_cpu")

FORMS = ("indices", "mask")
DECLINED = {"features": "dropout", "pages": "line up with pages", "varlen-pages": "int8"}
SERVED = {name: case for name, case in CASES.items() if case.sparse and name.split("-", 1)[1] not in DECLINED}
MORE = {
    "features": dense(90, 120, softcap=5.0, alibi="head", sinks=True, magnitude=3),
    "everything": replace(UNEVEN, causal=True, window=(30, 0), softcap=5.0, alibi="batch", sinks=True),
    "sinks-empty-rows": dense(60, 20, sinks=True, causal=True),
    "scale-negative": dense(70, 70, scale=-0.2, causal=True),
    "scale-zero": dense(70, 70, scale=0.0, causal=True),
    "padded-heads": dense(40, 70, head_dim=40, head_dim_v=24, strides="sliced"),
    "uneven-blocks": dense(100, 150, block=(48, 80), causal=True, seed=1),
    "varlen-one-choice": replace(RAGGED, sparse_heads="one", window=(16, 16), tail=9, strides="heads_first"),
    "decode": replace(DECODE, batch_idx=True, leftpad=True, alibi="batch"),
    "small-pages": replace(DECODE, page_size=16, batch_idx=True),
    "freed-pages": replace(DECODE, page_size=16, window=(40, 0), freed_pages=True),
    "decode-sinks": replace(DECODE, sinks=True, num_splits=2),
    "large-pages": replace(CHUNKED, page_size=128, append=20),
    "varlen-pages": replace(UNEVEN, page_size=48, causal=True),
    **{f"group-{n}": dense(21, 100, heads=(2 * n, 2), causal=True) for n in (1, 3, 7, 16, 20, 72)},
}


@pytest.mark.parametrize("name", SERVED)
def test_conformance(name):
    run(SERVED[name], "tilelang", torch.float16, may_decline=False)


@pytest.mark.parametrize("name", MORE)
@pytest.mark.parametrize("form", FORMS)
def test_more_calls(form, name):
    run(replace(MORE[name], sparse=form), "tilelang", torch.float16, may_decline=False)


@pytest.mark.parametrize("name", ["indices-varlen", "indices-large-scores", "indices-window"])
def test_in_fp32_where_rounding_hides_nothing(name):
    run(CASES[name], "tilelang", torch.float32, may_decline=False)


@pytest.mark.parametrize("seed", range(60))
def test_random_calls(seed):
    case = replace(random_case(seed), sparse=FORMS[seed % 2], head_dim=64, head_dim_v=0, dropout=0.0, quantized="")
    case = replace(case, chunk=0, qv=False, descales=False, unused_queries=0)
    case = replace(case, page_size=0 if case.leftpad else case.page_size // 16 * 16)
    case = replace(case, block=(32, 32)) if case.page_size else case
    run(case, "tilelang", torch.float16, may_decline=False)


@pytest.mark.parametrize("name", DECLINED)
@pytest.mark.parametrize("form", FORMS)
def test_the_rest_of_the_suite_is_declined_with_a_reason(form, name):
    call, kwargs = prepare(CASES[f"{form}-{name}"], torch.float16)
    assert DECLINED[name] in "; ".join(fa.explain(call.fn, **kwargs, backend="tilelang").declined["tilelang"])


def test_new_lengths_heads_and_options_build_nothing():
    run(CASES["indices-varlen"], "tilelang", torch.float16, may_decline=False)
    built = build.cache_info().currsize
    other = replace(UNEVEN, sparse="indices", heads=(3, 1), scale=0.1, block=(128, 128), softcap=9.0, causal=True)
    run(other, "tilelang", torch.float16, may_decline=False)
    assert build.cache_info().currsize == built


def agrees_with_vanilla(call, kwargs, **changes):
    want = call.fn(**kwargs, backend="vanilla")
    torch.testing.assert_close(call.fn(**kwargs | changes, backend="tilelang"), want, atol=3e-3, rtol=0)


@pytest.mark.parametrize("form", FORMS)
def test_overestimated_lengths(form):
    call, kwargs = prepare(replace(UNEVEN, sparse=form, tail=300), torch.float16, lse=False)
    agrees_with_vanilla(call, kwargs, max_seqlen_q=10_000, max_seqlen_k=10_000)


@pytest.mark.parametrize("form", FORMS)
def test_tokens_before_the_first_offset_are_padding(form):
    call, kwargs = prepare(replace(RAGGED, sparse=form), torch.float16, lse=False)
    for name in {"q", "k", "v", "block_indices"} & kwargs.keys():
        kwargs[name] = torch.cat([kwargs[name][-70:], kwargs[name]])
    kwargs |= {name: kwargs[name] + 70 for name in ("cu_seqlens_q", "cu_seqlens_k")}
    leaves = [kwargs[name].requires_grad_() for name in "qkv"]
    outs = [call.fn(**kwargs, backend=backend) for backend in ("tilelang", "vanilla")]
    results = [(out, *torch.autograd.grad(out, leaves, leaves[0])) for out in outs]
    torch.testing.assert_close(*results, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("nothing", [-7, -(2**40), 2**32, 2**62])
def test_any_index_out_of_range_selects_nothing(nothing):
    call, kwargs = prepare(CASES["indices-plain"], torch.float16, lse=False)
    indices = kwargs["block_indices"].long()
    agrees_with_vanilla(call, kwargs, block_indices=indices.where(indices >= 0, nothing))


@pytest.mark.parametrize("high_block", [0, 1])
def test_scores_that_differ_by_hundreds_between_blocks(high_block):
    q, v = torch.ones(1, 3, 1, 64).half(), torch.randn(1, 64, 1, 64).half()
    k, high = torch.full_like(v, -20), slice(32 * high_block, 32 * high_block + 32)
    k[:, high] = 20
    indices = torch.tensor([0, 1]).expand(1, 3, 1, 2)
    out = fa.flash_attn_func(q, k, v, block_indices=indices, block_size=32, backend="tilelang")
    torch.testing.assert_close(out, v[:, high].mean(1, keepdim=True).expand_as(out), atol=1e-3, rtol=0)


def test_blocks_that_are_not_chosen_are_not_read():
    q, k, v = (torch.randn(1, 96, 2, 64).half() for _ in "qkv")
    k[:, 32:64] = v[:, 32:64] = torch.nan
    leaves = [x.requires_grad_() for x in (q, k, v)]
    indices = torch.tensor([2, 0]).expand(1, 96, 1, 2)
    out = fa.flash_attn_func(*leaves, block_indices=indices, block_size=32, backend="tilelang")
    assert all(x.isfinite().all() for x in (out, *torch.autograd.grad(out.sum(), leaves)))


@pytest.mark.parametrize("form", FORMS)
def test_prepared_blocks_serve_calls_with_other_lengths_and_masks(form):
    call, kwargs = prepare(replace(RAGGED, sparse=form), torch.float16, lse=False)
    ready = {f"block_{form}": prepare_blocks(kwargs[f"block_{form}"])}
    agrees_with_vanilla(call, kwargs, **ready)
    kwargs["cu_seqlens_k"][1] -= 20
    agrees_with_vanilla(call, kwargs, **ready)

    call, kwargs = prepare(dense(70, 90, sparse=form), torch.float16, backward=True, lse=False)
    ready, leaves = {f"block_{form}": prepare_blocks(kwargs[f"block_{form}"])}, [kwargs[name] for name in "qkv"]
    for causal in False, True:
        outs = [call.fn(**kwargs | {"causal": causal} | blocks, backend="tilelang") for blocks in (ready, {})]
        ours, expected = ((out, *torch.autograd.grad(out.sum(), leaves)) for out in outs)
        torch.testing.assert_close(ours, expected, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["everything", "uneven-blocks", "small-pages", "decode-sinks"])
def test_a_mask_that_is_served_in_batches(name, monkeypatch):
    monkeypatch.setattr(schedule, "MOST_ENTRIES", 20)
    run(replace(MORE[name], sparse="mask"), "tilelang", torch.float16, may_decline=False)


@pytest.fixture
def launches(monkeypatch):
    """The grid of each launch, or None for a table's. Each must put the current device back afterwards."""
    grids, guarded = [], []

    @contextmanager
    def device_of(x):
        guarded.append(x)
        yield
        guarded.pop()

    def watched(self, tile, dtype, gpu):
        def launch(*arguments):
            assert guarded
            grids.append(next(x for x in arguments if isinstance(x, int)) if isinstance(tile, Tile) else None)
            build(tile, dtype)(*arguments)

        return launch

    monkeypatch.setattr(torch.cuda, "device_of", device_of)
    monkeypatch.setattr(OnCpu, "build", watched)
    return grids


def test_every_launch_restores_the_current_device(launches):
    run(CASES["indices-plain"], "tilelang", torch.float16, may_decline=False)
    assert [grid is None for grid in launches] == [True, True, False] * 2 + [True, False]


@pytest.mark.parametrize("form", FORMS)
def test_later_dense_calls_with_prepared_blocks_build_no_table(form, launches):
    call, kwargs = prepare(dense(70, 90, sparse=form), torch.float16, backward=True, lse=False)
    kwargs[f"block_{form}"] = prepare_blocks(kwargs[f"block_{form}"])
    for _ in range(2):
        launches.clear()
        call.fn(**kwargs, backend="tilelang").sum().backward()
    assert len(launches) == 3 and None not in launches


def test_decoding_one_sequence_gives_each_block_a_thread_block(launches):
    q, k, v = (torch.randn(1, *shape, 64).half() for shape in ((1, 8), (1024, 2), (1024, 2)))
    sparsity = {"block_indices": torch.randperm(32).view(1, 1, 2, 16), "block_size": 32}
    ours, expected = (fa.flash_attn_with_kvcache(q, k, v, **sparsity, backend=name) for name in ("tilelang", "vanilla"))
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)
    assert launches == [None, None, 2 * 16]
