from flash_attn_compat.utils.distributed import get_dim_for_local_rank
from tests.support.ranks import torchrun


def test_on_two_ranks():
    assert torchrun("-m", "tests.utils.two_rank_checks").count("all checks passed") == 2


def test_uneven_shares():
    assert [get_dim_for_local_rank(28, 3, rank, multiple_of=4) for rank in range(3)] == [12, 8, 8]
