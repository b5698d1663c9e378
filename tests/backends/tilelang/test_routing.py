"""Bad sparse arguments, and what the tilelang backend does before any kernel: none of it needs TileLang."""

import sys
import warnings
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat._backends.tilelang import attention as tilelang
from flash_attn_compat._backends.tilelang import toolchain
from flash_attn_compat._backends.tilelang.tiles import HEAD_DIMS, choose, kernels_for
from flash_attn_compat._core.attention.op import ATTENTION
from flash_attn_compat._core.dispatch import planner, router
from tests.support.attention import CASES, prepare

Q, K = torch.zeros(2, 40, 4, 64), torch.zeros(2, 70, 2, 64)
INDICES, MASK = torch.zeros(2, 40, 2, 3, dtype=torch.int32), torch.ones(2, 4, 2, 3, dtype=torch.bool)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"block_indices": INDICES[:, 1:]}, ValueError, "block_indices has shape"),
        ({"block_indices": INDICES[0]}, ValueError, "block_indices has shape"),
        ({"block_indices": INDICES.repeat(1, 1, 2, 1)}, ValueError, "heads_k = 2 or 1"),
        ({"block_indices": INDICES.float()}, TypeError, "block_indices has dtype"),
        ({"block_indices": INDICES.tolist()}, TypeError, "block_indices is of type list"),
        ({"block_indices": INDICES, "block_size": None}, ValueError, "block_size is None"),
        ({"block_indices": INDICES, "block_size": (32, 32)}, ValueError, "it must be an int"),
        ({"block_mask": MASK[..., 1:]}, ValueError, "k_blocks = 3"),
        ({"block_mask": MASK[:, 1:]}, ValueError, "heads = 4 or 2 or 1"),
        ({"block_mask": MASK.float()}, TypeError, "block_mask has dtype"),
        ({"block_mask": MASK, "block_size": None}, ValueError, "block_size is None"),
        ({"block_mask": MASK, "block_size": 0}, ValueError, "block_size is 0"),
        ({"block_mask": MASK, "block_indices": INDICES}, ValueError, "pass only one"),
        ({}, ValueError, "block_size needs"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        fa.flash_attn_func(Q, K, K, **{"block_size": 32} | options)


class Elsewhere(str):
    """The CPU, under a name that the router takes for an accelerator's."""

    type = "cuda"


@pytest.fixture
def offered(monkeypatch):
    """The CPU stands in for a GPU, on which only tilelang and vanilla take sparse calls."""
    monkeypatch.setattr(tilelang.BACKEND, "devices", ("cpu",))
    monkeypatch.setattr(ATTENTION, "backends", (tilelang.BACKEND, ATTENTION.reference))
    monkeypatch.setattr(planner, "warn_if_unfused", lambda route, _: router.warn_if_unfused(route, Elsewhere()))
    monkeypatch.setattr(router, "_warned", set())
    ATTENTION.forget_plans()
    yield
    ATTENTION.forget_plans()


@pytest.mark.usefixtures("offered")
def test_a_missing_tilelang_warns_once_and_the_answer_is_right(monkeypatch):
    monkeypatch.setitem(sys.modules, "tilelang", None)
    monkeypatch.setattr(toolchain, "missing", toolchain.missing.__wrapped__)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name in "indices-plain", "indices-causal", "mask-varlen":
            call, kwargs = prepare(CASES[name], torch.float16, lse=False)
            assert torch.equal(call.fn(**kwargs), call.fn(**kwargs, backend="vanilla"))
    assert len(caught) == 1 and "pip install tilelang" in str(caught[0].message)


@pytest.mark.usefixtures("offered")
@pytest.mark.parametrize(
    ("change", "gpu", "reason"),
    [
        ({}, (9, 0), None),
        ({"heads": (1, 1), "head_dim": 256}, (8, 6), None),
        ({}, (7, 5), "compute capability 8.0"),
        ({"sparse": ""}, (9, 0), "only calls with block_indices or block_mask"),
        ({"head_dim": 320}, (9, 0), "the head size is 320"),
        ({"dropout": 0.1}, (9, 0), "dropout"),
        ({"layout": "cache", "page_size": 24}, (9, 0), "line up with pages"),
        ({"layout": "cache", "page_size": 32, "leftpad": True}, (9, 0), "cache_leftpad"),
    ],
)
def test_what_is_declined(change, gpu, reason, monkeypatch):
    monkeypatch.setattr(toolchain, "missing", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: gpu)
    call, kwargs = prepare(replace(CASES["indices-plain"], **change), torch.bfloat16)
    route = fa.explain(call.fn, **kwargs)
    assert route.backend == "tilelang" if reason is None else reason in "; ".join(route.declined["tilelang"])


@pytest.mark.parametrize("gpu", [(8, 0), (8, 6), (9, 0), (12, 0)])
def test_every_choice_fits_in_shared_memory(gpu):
    budget = toolchain.Gpu(*gpu).shared_bytes
    for head_dim, rows, block_k in product(HEAD_DIMS, (1, 20, 64, 1000), (32, 64, 128)):
        for kernel in kernels_for(head_dim):
            assert choose(kernel, head_dim, rows, block_k, budget).shared_bytes <= budget


def test_an_old_tilelang_is_declined(monkeypatch):
    monkeypatch.setitem(sys.modules, "tilelang", SimpleNamespace(__version__="0.1.6.post2"))
    assert "too old" in toolchain.missing.__wrapped__()
