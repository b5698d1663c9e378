import json
import math
import pickle
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import flash_attn_compat as fa
from flash_attn_compat._core.precision import matmul_precision
from flash_attn_compat._tools.diagnostics import saved_call
from tests.support.attention import CASES, MASK_CASES, prepare

# Files that earlier releases wrote. Never regenerate one: add files for a new version beside them.
SAVED = Path(__file__).parent / "saved"
VERSION_1 = sorted(SAVED.glob("v1-*.safetensors"))


def contents(path):
    with safe_open(path, "pt") as file:
        return load_file(path), file.metadata()


@pytest.mark.parametrize(
    "name",
    [
        "strides-sliced", "varlen-dropout", "decode-fp8-token-pages", "decode-int4-head", "speculative", "mask-varlen",
        "all-masks-cache", "attn-bias-expanded",
    ],
)  # fmt: skip
def test_a_failing_call_is_saved_and_replayed(name, tmp_path, break_vanilla, monkeypatch, command):
    path = tmp_path / "call.safetensors"
    call, kwargs = prepare((CASES | MASK_CASES)[name], torch.bfloat16)
    break_vanilla(after=lambda result: result.out[0].add_(1))
    with pytest.raises(fa.VerificationError) as caught, fa.verify(save=path):
        call.fn(**kwargs, backend="vanilla")
    assert caught.value.path == path

    broken = command("replay", path)
    assert broken.code == 1 and "vanilla on cpu: FAILS at sequence 0, head 0, row 0" in broken.out
    monkeypatch.undo()
    mended = command("replay", path)
    assert mended.code == 0 and "the saved result: FAILS at sequence 0" in mended.out
    assert "vanilla on cpu: agrees" in mended.out and __file__ in mended.out


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_a_call_is_verified_and_replayed_at_its_matmul_precision(precision, tmp_path, break_vanilla, command):
    inputs, path = torch.randn(3, 1, 300, 2, 64), tmp_path / "call.safetensors"
    with matmul_precision(precision):
        with fa.verify():
            fa.flash_attn_func(*inputs, causal=True)
        break_vanilla(after=lambda result: result.out[0].add_(1))
        with pytest.raises(fa.VerificationError), fa.verify(path):
            fa.flash_attn_func(*inputs, backend="vanilla")
    assert saved_call.load(path).matmul_precision == {"high": "highest"}.get(precision, precision)
    assert command("replay", path, "--backend", "cpu").code == 0 and torch.get_float32_matmul_precision() == "highest"


def test_only_the_pages_of_the_call_are_saved(tmp_path):
    cache, table = torch.randn(500, 4, 1, 8), torch.tensor([[321, 7, -1]])
    q = torch.full((1, 1, 1, 8), torch.inf)
    with pytest.raises(fa.VerificationError), fa.verify(save=tmp_path / "call"):
        fa.flash_attn_with_kvcache(q, cache, cache, cache_seqlens=6, block_table=table, backend="vanilla")
    request = saved_call.load(tmp_path / "call").request
    assert len(request.k) == 3 and torch.equal(request.k[request.layout.block_table[0, :2]], cache[[321, 7]])


@pytest.mark.parametrize("path", VERSION_1, ids=lambda path: path.stem)
def test_version_1_keeps_its_meaning(path, command):
    run = command("replay", path)
    assert run.code == 0 and "the saved result: agrees" in run.out and "vanilla on cpu: agrees" in run.out


def test_what_is_written_is_what_the_pinned_files_hold(tmp_path):
    """If this fails, the format has changed: raise VERSION, keep reading the old files, and pin new ones."""
    for path in VERSION_1:
        saved_call.save(tmp_path / "copy", saved_call.load(path))
        (tensors, metadata), (old_tensors, old_metadata) = contents(tmp_path / "copy"), contents(path)
        assert json.loads(metadata.pop("options")) == json.loads(old_metadata.pop("options"))
        assert metadata == old_metadata
        torch.testing.assert_close(tensors, old_tensors, rtol=0, atol=0)


def edited(path, tensors=(), drop="", **metadata):
    old_tensors, old_metadata = contents(SAVED / "v1-packed.safetensors")
    old_tensors.pop(drop, None)
    save_file({**old_tensors, **dict(tensors)}, path, {**old_metadata, **metadata})


BAD_FILES = {
    "missing": (lambda path: None, "does not exist"),
    "folder": (Path.mkdir, "is not a file"),
    "empty": (Path.touch, "truncated"),
    "cut-header": (lambda path: path.write_bytes(VERSION_1[0].read_bytes()[:100]), "truncated"),
    "cut-data": (lambda path: path.write_bytes(VERSION_1[0].read_bytes()[:-1]), "truncated"),
    "pickle": (lambda path: path.write_bytes(pickle.dumps({"q": [1.0] * 50})), "not a safetensors file"),
    "weights": (lambda path: save_file({"weight": torch.ones(2)}, path), "not a call that flash_attn_compat saved"),
    "newer": (lambda path: edited(path, version="2"), "format version 2, and this release reads up to 1; upgrade"),
    "version": (lambda path: edited(path, version="one"), "its format version is 'one'"),
    "no-q": (lambda path: edited(path, drop="request.q"), "lacks request.q"),
    "json": (lambda path: edited(path, options="{"), "is damaged"),
    "unknown": (lambda path: edited(path, options='{"sparkle": 1}'), "holds sparkle"),
    "type": (lambda path: edited(path, options='{"softcap": "3"}'), "softcap is '3'"),
    "offsets": (
        lambda path: edited(path, {"request.cu_seqlens_k": torch.tensor([0, 9, 99])}),
        "cu_seqlens_k[2] = 99",
    ),
    "result": (lambda path: edited(path, {"result.out": torch.ones(2)}), "result.out has shape (2,)"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_gets_a_clear_message(name, tmp_path, command):
    write, message = BAD_FILES[name]
    write(path := tmp_path / "call")
    run = command("replay", path)
    assert run.code == 2 and run.err.startswith(f"error: {path} ") and message in run.err and not run.out


def test_a_backend_that_declines_says_why(command):
    run = command("replay", SAVED / "v1-packed.safetensors", "--backend", "torch")
    assert run.code == 2 and "torch declines: softcap is not supported" in run.out


@pytest.mark.parametrize("path", VERSION_1, ids=lambda path: path.stem)
def test_an_edited_option_is_replayed_or_refused_by_name(path, tmp_path, command):
    tensors, metadata = contents(path)
    options = json.loads(metadata["options"])
    edits = {bool: [False, True], int: [-7, 0, 2**70], float: [-1.0, 0.5, 1e300, math.nan], str: ["nothing"]}
    for name, old in options.items():
        for value in edits[type(old)]:
            save_file(tensors, tmp_path / "call", metadata | {"options": json.dumps(options | {name: value})})
            run = command("replay", tmp_path / "call")
            assert run.code in (0, 1) or " is damaged: " in run.err, (name, value)
