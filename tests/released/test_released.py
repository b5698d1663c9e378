"""What was stored with a release still works. Saved calls are in diagnostics/test_replay.py."""

from pathlib import Path

import pytest
import torch
from packaging.version import Version
from safetensors import safe_open
from safetensors.torch import load_file

import flash_attn_compat as fa

pytestmark = pytest.mark.parametrize(
    "release", [file.parent for file in Path(__file__).parent.glob("*/program.pt2")], ids=lambda folder: folder.name
)


def test_exported_program_gives_the_same_answers(release):
    with safe_open(release / "program.safetensors", "pt") as file:
        if Version(torch.__version__).release < Version(file.metadata()["torch"]).release:
            pytest.skip("PyTorch does not read programs that a later PyTorch exported")
    tensors = load_file(release / "program.safetensors")
    inputs, outputs = ([tensors[key] for key in sorted(tensors) if kind in key] for kind in ("input", "output"))
    torch.testing.assert_close(list(torch.export.load(release / "program.pt2").module()(*inputs)), outputs)


@pytest.mark.parametrize("dtype", ["int8", "int4", "fp8"])
@pytest.mark.parametrize("granularity", ["token", "channel", "tensor"])
def test_quantised_cache_gives_the_same_answers(release, dtype, granularity):
    tensors = load_file(release / "caches.safetensors")
    parts = "stored", "scale", "values", "out"
    stored, scale, values, out = (tensors[f"{dtype} {granularity} {part}"] for part in parts)
    assert torch.equal(fa.dequantize_kv(stored, scale), values)
    assert torch.equal(fa.dequantize_kv(*fa.quantize_kv(tensors["kv"], dtype, granularity)), values)
    now = fa.flash_attn_with_kvcache(tensors["q"], stored, stored, k_scale=scale, v_scale=scale)
    torch.testing.assert_close(now, out)
