import pytest
import torch

from flash_attn_compat._backends import cpu


@pytest.fixture(autouse=True)
def seeded():
    """No test's random values depend on which tests ran before it."""
    torch.default_generator.manual_seed(0)


@pytest.fixture(params=cpu.instruction_sets() or ["the extension is missing"])
def instruction_set(request):
    """Each one that this processor has."""
    with cpu.use_instruction_set(request.param):
        yield request.param


@pytest.fixture
def threads():
    """Sets the number of threads, for this test only."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
