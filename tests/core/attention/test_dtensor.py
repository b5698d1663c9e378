from tests.support.ranks import torchrun


def test_on_two_ranks():
    assert "all checks passed" in torchrun("-m", "tests.core.attention.dtensor_checks")
