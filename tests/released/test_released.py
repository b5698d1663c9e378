"""What was written against a release, or stored with it, still works. Saved calls are in diagnostics/test_replay.py."""

import json
from pathlib import Path

import pytest
import torch
from packaging.version import Version
from safetensors import safe_open
from safetensors.torch import load_file

import flash_attn_compat as fa

from . import record

pytestmark = pytest.mark.parametrize(
    "release", [file.parent for file in Path(__file__).parent.glob("*/surface.json")], ids=lambda folder: folder.name
)


def promised(release, part):
    return json.loads((release / "surface.json").read_text())[part]


def test_signatures_only_gain_optional_parameters(release):
    current = record.signatures()
    for name, before in promised(release, "signatures").items():
        now = current[name]
        positional = [p for p in before if p.startswith("POSITIONAL")]
        assert now[: len(positional)] == positional, name
        assert set(before) <= set(now), name
        assert all("=" in p or p.startswith("VAR") for p in set(now) - set(before)), name


def test_flags_remain(release):
    for command, before in promised(release, "flags").items():
        assert set(before) <= set(record.flags(command)), command


def test_schemas_only_gain_trailing_arguments_with_defaults(release):
    for name, before in promised(release, "schemas").items():
        (arguments, results), (arguments_now, results_now) = before.split(") -> "), record.schema(name).split(") -> ")
        assert arguments_now.startswith(arguments) and results_now == results
        assert all("=" in added for added in arguments_now.removeprefix(arguments).split(", ")[1:])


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
