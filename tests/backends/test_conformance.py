import pytest
import torch

from flash_attn_compat._backends import cpu
from tests.support.attention import CASES, random_case, run

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_vanilla(name, dtype):
    run(CASES[name], "vanilla", dtype, may_decline=False)


@pytest.mark.parametrize("seed", range(90))
def test_vanilla_on_random_calls(seed):
    run(random_case(seed), "vanilla", DTYPES[seed % 3], may_decline=False)


def dtypes_by_instruction_set(number):
    """The best instruction set takes every dtype, and the others take them in turn."""
    for place, name in enumerate(cpu.instruction_sets()):
        yield from ((name, dtype) for dtype in (DTYPES if place == 0 else [DTYPES[(number + place) % 3]]))


@pytest.mark.parametrize(
    ("name", "instruction_set", "dtype"),
    [(name, *setting) for number, name in enumerate(CASES) for setting in dtypes_by_instruction_set(number)],
    indirect=["instruction_set"],
    ids=str,
)
def test_cpu(name, dtype, instruction_set):
    run(CASES[name], "cpu", dtype, may_decline=False)


@pytest.mark.parametrize(
    ("seed", "instruction_set"),
    [(seed, name) for seed in range(240) for name in cpu.instruction_sets()[seed // 3 % 2 :: 2]],
    indirect=["instruction_set"],
)
def test_cpu_on_random_calls(seed, instruction_set):
    run(random_case(seed), "cpu", DTYPES[seed % 3], may_decline=False, lse=seed % 4 > 0, backward=seed % 5 > 0)
