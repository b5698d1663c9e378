"""Our launches, through Triton's real loader and launcher, down to a CUDA driver that only records them."""

import pytest
import torch
from triton.runtime.jit import JITFunction

import flash_attn_compat as fa
from flash_attn_compat._backends.cpu import attention as cpu
from flash_attn_compat._backends.triton.toolchain import Gpu
from tests.vendors.triton.mock_driver import MockDriver
from tests.vendors.triton.on_cpu import forget


@pytest.fixture
def driver(monkeypatch):
    yield lambda arch="sm_90", **options: MockDriver(monkeypatch, Gpu(arch, 132), **options)
    forget()


def step(shift=0):
    """One of decoding, with pages and rotary. q starts `shift` elements into its memory."""
    shapes = {"k_cache": (64, 16, 2), "v_cache": (64, 16, 2), "k": (2, 1, 2), "v": (2, 1, 2), "rotary_cos": (512,)}
    tensors = {name: torch.zeros(*shape, 32 if "rotary" in name else 64).half() for name, shape in shapes.items()}
    return tensors | {
        "q": torch.zeros(shift + 2 * 8 * 64).half()[shift:].view(2, 1, 8, 64),
        "rotary_sin": tensors["rotary_cos"].clone(),
        "cache_seqlens": torch.tensor([300, 7], dtype=torch.int32),
        "block_table": torch.arange(64, dtype=torch.int32).view(2, 32),
    }


def test_a_step_of_decoding_is_three_launches_that_are_replayed_with_new_tensors(driver, monkeypatch):
    mock, first, second = driver(), step(), step()
    outs = [fa.flash_attn_with_kvcache(**first, softmax_scale=0.25, backend="triton")]
    monkeypatch.setattr(JITFunction, "run", lambda *arguments, **options: pytest.fail("it searched for the kernel"))
    outs.append(fa.flash_attn_with_kvcache(**second, softmax_scale=0.25, backend="triton"))
    for tensors, out, start in (first, outs[0], 0), (second, outs[1], 3):
        append, attend, merge = mock.launches[start : start + 3]
        assert [x[:2] for x in (append, attend, merge)] == [
            ("append", (2, 2, 1)), ("attend", (4, 2, 1)), ("merge", (16, 1, 1)),
        ]  # fmt: skip
        assert {x.data_ptr() for x in tensors.values()} <= set(append.arguments)
        assert attend.arguments[0] in append.arguments and attend.arguments[0] != tensors["q"].data_ptr()  # rotated
        assert attend.arguments[4:8] == [tensors["k_cache"].data_ptr(), *(2 * n for n in (2048, 128, 64))]
        assert 0.25 in attend.arguments and merge.arguments[0] == out.data_ptr()


def test_a_tensor_with_another_alignment_gets_another_kernel(driver):
    mock = driver()
    for shift in 0, 1:
        fa.flash_attn_with_kvcache(**step(shift), backend="triton")
    assert mock.launches[0].function != mock.launches[3].function


def test_a_kernel_that_does_not_fit_loads_fewer_tiles_ahead(driver):
    mock, x = driver(shared_kib=24), torch.zeros(1, 1, 1, 64).half()
    fa.flash_attn_func(x, x, x, backend="triton")
    assert [launch.name for launch in mock.launches] == ["attend"]


@pytest.mark.parametrize("gpu", [{"shared_kib": 1}, {"arch": "sm_99"}], ids=["cannot be loaded", "cannot be compiled"])
def test_a_call_without_a_kernel_goes_elsewhere_before_anything_is_launched(gpu, driver, monkeypatch):
    mock, tensors = driver(**{"shared_kib": 99} | gpu), step() | {"v": torch.ones(2, 1, 2, 64).half()}
    monkeypatch.setattr(cpu.BACKEND, "devices", ())
    with pytest.warns(RuntimeWarning, match="Triton cannot build") as warned:
        outs = [fa.flash_attn_with_kvcache(**tensors, softcap=9.0) for _ in range(2)]
    assert len(warned) == 1 and not mock.launches
    assert all(torch.allclose(out[1], torch.tensor(1 / 8).half()) for out in outs)
    assert "cannot build" in fa.explain(fa.flash_attn_with_kvcache, **tensors, softcap=9.0).declined["triton"][0]
