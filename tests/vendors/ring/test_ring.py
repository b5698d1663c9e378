from tests.support.ranks import torchrun


def test_every_variant_matches_one_process():
    printed = torchrun("-m", "flash_attn_compat", "run", "tests/vendors/ring/variants.py")
    assert printed.count("matches") == 7


def test_the_example():
    printed = torchrun("examples/ring.py", "--tokens=40")
    assert "heads: dk is (1, 80, 1, 64) on each rank" in printed
    assert "sequence: dk is (1, 40, 2, 64) on each rank" in printed
