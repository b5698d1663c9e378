"""The kernels' tests, on the builds that conftest.py lists."""

from itertools import cycle

import pytest
import torch

from flash_attn_compat.core.attention.request import Request
from tests.support import attention as conformance
from tests.support import delta_rule as linear

from . import mutants

DTYPES = [torch.bfloat16, torch.float32, torch.float16]


@pytest.fixture
def seeds(request):
    return range(request.config.getoption("seeds"))


def in_turn(items):
    """Each with a dtype. What is printed says which one failed."""
    for item, dtype in zip(items, cycle(DTYPES)):
        print(item, dtype)
        yield item, dtype


def test_attention(driver, seeds):
    for case, dtype in in_turn([*conformance.CASES.values(), *map(conformance.random_case, seeds)]):
        conformance.run(case, "cpu", dtype, may_decline=False)


@pytest.mark.parametrize("driver", ["address-avx512_bf16"], indirect=True)
def test_the_bf16_dot_product(driver):
    """Only bf16 reaches it, and the other tests give that to a third of the cases."""
    for case in conformance.CASES.values():
        print(case)
        conformance.run(case, "cpu", torch.bfloat16, backward=False, may_decline=False)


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
        driver.forward("avx2", 1, Request(x, x, x[:, :4]), 24, x.clone(), None)
