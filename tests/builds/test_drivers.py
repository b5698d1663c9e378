"""The kernels' tests, on the builds that conftest.py lists."""

from dataclasses import replace
from itertools import cycle

import pytest
import torch

from flash_attn_compat._backends import cpu
from flash_attn_compat._core.attention.request import Request
from tests.backends import test_masks
from tests.backends.cpu import test_append
from tests.support import attention as conformance
from tests.support import delta_rule as linear

from . import mutants
from .conftest import EXTENSIONS, build
from .driver import Driver

DTYPES = [torch.bfloat16, torch.float32, torch.float16]


@pytest.fixture
def seeds(request):
    return range(request.config.getoption("seeds"))


def in_turn(items):
    """Each with a dtype. What is printed says which one failed."""
    for item, dtype in zip(items, cycle(DTYPES)):
        print(item, dtype)
        yield item, dtype


def lightened(case):
    """A large case with one key head, and one of its sequences if they are alike. The lengths stay as they are."""
    if sum(queries * keys for queries, keys in case.lengths) * case.heads[0] < 50_000:
        return case
    return replace(case, heads=(case.heads[0] // case.heads[1], 1), lengths=tuple(dict.fromkeys(case.lengths)))


@pytest.fixture
def cases(seeds, request):
    """A few large cases hold most of the arithmetic. The AVX2 build is the fastest, so it takes them at full size."""
    whole = [*conformance.CASES.values(), *map(conformance.random_case, seeds)]
    whole += [*conformance.MASK_CASES.values(), *conformance.tile_edge_cases()]
    whole += map(conformance.random_masked_case, seeds)
    full_size = request.config.getoption("full_size") or "address-avx2" in request.node.name
    return whole if full_size else [lightened(case) for case in whole]


def test_attention(driver, cases):
    for case, dtype in in_turn(cases):
        conformance.run(case, "cpu", dtype, may_decline=False)


@pytest.mark.parametrize("driver", EXTENSIONS, indirect=True)
def test_the_16_bit_products(driver, cases, request):
    """The int16 products differ only in one instruction from AVX2's, so those builds take every other case."""
    integers = "vnni" in request.node.name
    dtypes = cycle([torch.bfloat16, torch.float16] if integers else [torch.bfloat16])
    for number, (case, dtype) in enumerate(zip(cases[:: 1 + integers], dtypes)):  # noqa: B905
        print(case, dtype)
        conformance.run(case, "cpu", dtype, backward=number % 3 == 0, may_decline=False)


@pytest.mark.parametrize("driver", ["aarch64-neon_dot"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_8_bit_products(driver, cases, dtype):
    for case in cases:
        if case.quantized:
            print(case)
            conformance.run(case, "cpu", dtype, may_decline=False)


@pytest.mark.parametrize("driver", ["address-avx2", "thread-baseline"], indirect=True)
def test_hidden_keys_that_are_not_finite(driver):
    for name in test_masks.SPOILT:
        print(name)
        test_masks.test_a_key_that_is_not_finite_reaches_only_the_queries_that_see_it(name, "cpu")


@pytest.mark.parametrize("driver", ["address-baseline", "aarch64-baseline"], indirect=True)
def test_appends(driver, seeds):
    for seed in seeds:
        print(seed)
        test_append.test_random_appends(seed)


@pytest.mark.parametrize("driver", ["address-avx2", "aarch64-baseline"], indirect=True)
def test_rotations(driver, seeds):
    for seed in seeds:
        print(seed)
        test_append.assert_rotates_alike(seed)


def test_a_faulty_amx_steps_aside(monkeypatch):
    monkeypatch.setenv("EMULATE_FAULTY_AMX", "1")
    monkeypatch.setattr(cpu.extension, "kernels", driver := Driver(build("address")))
    with pytest.warns(UserWarning, match="AMX kernel failed its self-check"):
        assert set(driver.names) - set(cpu.instruction_sets()) == {"amx"}
    driver.close()


def test_delta_rule(driver, seeds):
    cut = linear.Case("cut into pieces", lengths=(270, 5), heads_k=1, head_dim_v=70, initial_state=True, l2norm=True)
    for case, dtype in in_turn([cut, *linear.CASES, *map(linear.random_case, seeds)]):
        linear.run(case, "cpu", dtype, grad=True)


@pytest.mark.parametrize("make_call", [mutants.attention_call, mutants.delta_rule_call])
def test_spoilt_calls(driver, seeds, make_call):
    served = [mutants.check(make_call, seed, dtype) for seed, dtype in in_turn(seeds)]
    assert any(served) and not all(served)


@pytest.mark.parametrize("driver", ["address-avx2"], indirect=True)
def test_one_value_too_few_is_reported(driver):
    x = torch.ones(1, 5, 1, 8)
    with pytest.raises(AssertionError, match="heap-buffer-overflow"):
        driver.forward("avx2", 1, Request.of(x, x, x[:, :4]), 24, x.clone(), None)
