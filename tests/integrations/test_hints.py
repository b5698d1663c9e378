"""What is printed after a crash."""

import sys
from types import ModuleType

import pytest
import torch

from flash_attn_compat._integrations.hints import hints
from flash_attn_compat.bert_padding import unpad_input
from flash_attn_compat.flash_attn_interface import _flash_attn_varlen_forward
from tests.support.programs import python

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="most are about a machine without CUDA")


def unpacks_four():
    _, _, _, _ = unpad_input(torch.ones(1, 1), torch.ones(1, 1))


def unpacks_eight():
    q, offsets = torch.ones(1, 1, 8), torch.tensor([0, 1])
    _, _, _, _, _, _, _, _ = _flash_attn_varlen_forward(q, q, q, offsets, offsets, 1, 1, 0.0, 0.5, causal=False)


def asserts_cuda():
    q = torch.ones(1)
    assert q.is_cuda


def raises(error):
    def crash():
        raise error

    return crash


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("options", "crash", "hint"),
    [
        ([], lambda: torch.ones(1).cuda(), "run --redirect-cuda"),
        ([], lambda: torch.ones(1).to(0), "run --redirect-cuda"),
        ([], lambda: torch.cuda.set_device(0), "run --redirect-cuda"),
        ([], lambda: torch.cuda.Event().record(), "run --redirect-cuda"),
        ([], lambda: torch.version.hip + torch.version.cuda + 1, "run --redirect-cuda"),
        ([], unpacks_four, "run --legacy-unpad"),
        ([], unpacks_eight, "provide --version 2.6.3"),
        ([], lambda: __import__("flash_attn_interface"), "run --fa3"),
        (["fa3"], lambda: 1 / 0, None),
        ([], lambda: __import__("xformers.ops"), "run --with xformers"),
        (
            [],
            raises(NotImplementedError("No operator found for `memory_efficient_attention_forward`")),
            "--with xformers",
        ),
        ([], raises(AssertionError("xFormers is required for using nested tensors")), "run --with xformers"),
        ([], lambda: __import__("sageattention"), "run --with sageattention"),
        ([], lambda: __import__("block_sparse_attn_cuda"), "run --with block_sparse_attn"),
        ([], asserts_cuda, "run --redirect-cuda"),
        ([], raises(RuntimeError("Distributed package doesn't have NCCL built in")), "run --redirect-cuda"),
        ([], raises(FileNotFoundError("/data/gpu/cuda.json")), None),
        ([], lambda: torch.ones(2) @ torch.ones(3), None),
        (["redirect_cuda"], asserts_cuda, None),
        (["redirect_cuda"], lambda: __import__("amp_C"), "amp_C is compiled for CUDA"),
        (["redirect_cuda"], lambda: __import__("yaml_extras"), None),
        (["redirect_cuda"], lambda CUDA_HOME=None: CUDA_HOME + "/bin", "compiles CUDA code"),
        (["redirect_cuda"], raises(OSError("nvcc cannot be redirected")), None),
        (["redirect_cuda"], lambda: __import__("selective_scan_cuda"), "selective_scan_cuda is compiled for CUDA"),
        (["redirect_cuda"], raises(OSError("libc10_cuda.so: cannot open")), "that package's CPU build"),
        (["redirect_cuda"], raises(ImportError("libcudart.so.12: cannot open")), "libcudart.so.12 is compiled"),
        (
            ["redirect_cuda"],
            raises(AssertionError("Torch not compiled with CUDA enabled")),
            "not one that is redirected",
        ),
    ],
)
def test_the_hint_for_a_symptom(options, crash, hint):
    with pytest.raises(Exception) as caught:
        crash()
    assert [hint in line for line in hints(caught.value, options)] == [True] * bool(hint)


def test_an_option_that_went_to_the_program(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--redirect-cuda"])
    (hint,) = hints(RuntimeError("CUDA is required"), [])
    assert "Put --redirect-cuda before" in hint


def test_a_crash_after_importing_fa3_names_the_option(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn_interface", ModuleType("flash_attn_interface"))
    (hint,) = hints(RuntimeError("expected 4 dimensions, got 3"), ["fa3"])
    assert "without --fa3" in hint


@pytest.mark.parametrize(
    ("program", "hinted"),
    [
        ("sys.excepthook = print; 8 // torch.cuda.device_count()", True),
        ("torch.accelerator.is_available(); raise SystemExit('Type fp16 is not supported')", True),
        ("torch.manual_seed(0); 8 // 0", False),
    ],
)
def test_any_failure_after_asking_for_cuda(program, hinted):
    result = python("-m", "flash_attn_compat", "run", "-c", f"import sys, torch; {program}")
    assert (result.returncode, "<string>:1 asked for CUDA" in result.stderr) == (1, hinted), result.stderr


@pytest.mark.parametrize(
    ("program", "status", "hint"),
    [
        ("raise SystemExit('no GPU')", 1, "--redirect-cuda"),
        ("from sys import exit; exit('no GPU')", 1, "--redirect-cuda"),
        ("try: import xformers\nexcept ImportError: sys.exit(3)", 3, "--with xformers"),
        ("try: import xformers\nexcept ImportError: raise SystemExit(0)", 0, None),
        ("try: sys.exit('no GPU')\nexcept SystemExit as error: assert error.code == 'no GPU'", 0, None),
        ("error = SystemExit('no GPU'); error.code = 2; raise error", 2, None),
    ],
)
def test_an_exit_counts_if_it_ends_the_program_with_an_error(program, status, hint):
    result = python("-m", "flash_attn_compat", "run", "-c", f"import sys\n{program}")
    assert result.returncode == status and (hint in result.stderr if hint else not result.stderr), result.stderr
