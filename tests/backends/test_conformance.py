import pytest
import torch

from tests.support.attention import CASES, random_case, run

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_vanilla(name, dtype):
    run(CASES[name], "vanilla", dtype, may_decline=False)


@pytest.mark.parametrize("seed", range(90))
def test_vanilla_on_random_calls(seed):
    run(random_case(seed), "vanilla", DTYPES[seed % 3], may_decline=False)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_cpu(name, dtype, instruction_set):
    run(CASES[name], "cpu", dtype, may_decline=False)


@pytest.mark.parametrize("seed", range(240))
def test_cpu_on_random_calls(seed, instruction_set):
    run(random_case(seed), "cpu", DTYPES[seed % 3], may_decline=False, lse=seed % 4 > 0, backward=seed % 5 > 0)
