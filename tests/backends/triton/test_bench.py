"""The benchmark's rows for this backend, on the CPU: they compare like with like."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from flash_attn_compat._tools.bench import fused, measure
from flash_attn_compat._tools.bench.rows import ROWS


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", ["sdpa", "new-lengths", *fused.FEATURES, "pages", "append"])
def test_a_row_agrees_with_its_peer(name):
    if name in ("new-lengths", "bias") and torch.__version__ < "2.7":
        pytest.skip("this release cannot run the peer on a CPU")
    row = ROWS[f"cuda-{name}"]
    if name in fused.FEATURES:  # flex_attention has no backward pass on the CPU
        row = row._replace(build=partial(row.build, training=False))
    (peer,) = measure.compare(row, replace(row.shape.shrunk(), device="cpu"), "", 1e-3, {})["peers"]
    assert peer["ms"] > 0 and (name in ("pages", "append") or peer["difference"] < 0.01)
