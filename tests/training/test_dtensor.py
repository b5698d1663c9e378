from .ranks import torchrun


def test_on_two_ranks():
    assert "all checks passed" in torchrun("-m", "tests.training.dtensor_checks")
