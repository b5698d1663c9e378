"""Two ranks under torchrun. They inherit the redirection from this process."""

from pathlib import Path

from flash_attn_compat._integrations.options import ENVIRONMENT_VARIABLE
from tests.support.ranks import torchrun

HERE = Path(__file__).parent


def test_a_training_script_matches_its_cpu_version(monkeypatch):
    redirected = torchrun(HERE / "train.py")
    monkeypatch.setenv(ENVIRONMENT_VARIABLE, "fa2")
    assert redirected == torchrun(HERE / "train.py", "cpu")
    losses = [float(loss) for loss in redirected.split()]
    assert losses[-1] < losses[0] / 2


def test_collectives_and_sharding():
    torchrun(HERE / "collectives.py")
