"""What differs on Windows. These run in Windows Python, on the installed wheel."""

import os
import sys
import threading
from pathlib import Path

import pytest
import torch

import flash_attn_compat as fa
from flash_attn_compat._backends import cpu
from flash_attn_compat._tools import cli
from flash_attn_compat._tools.cli import run
from tests.backends.cpu.jobs import attention_job, bits, delta_rule_job
from tests.support.programs import python, write


def test_it_finds_the_instruction_sets_that_linux_finds():
    assert sys.platform == "win32" and Path(fa.__file__).is_relative_to(sys.prefix)
    # Wine does not ask Linux for the tile registers, and says so.
    assert cpu.instruction_sets() == [name for name in os.environ["HOST_INSTRUCTION_SETS"].split() if name != "amx"]


def test_check(capsys):
    assert cli.main(["check", "--backend", "cpu"]) == 0, capsys.readouterr().out


def test_info_says_that_pytorchs_pool_is_shared(capsys):
    assert cli.main(["info"]) == 0
    assert "thread pool: PyTorch's" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(("pool", "started"), [("pytorch", 0), ("own", 1)])
def test_only_our_own_pool_starts_a_thread_and_python_exits_cleanly(monkeypatch, pool, started):
    monkeypatch.setenv("FLASH_ATTN_COMPAT_THREAD_POOL", pool)
    program = """if True:
        import psutil, torch, flash_attn_compat
        torch.set_num_threads(2)
        x = torch.zeros(1, 512, 4, 64).exp()  # starts PyTorch's threads
        before = psutil.Process().num_threads()
        for _ in range(3):
            torch.testing.assert_close(flash_attn_compat.flash_attn_func(x, x, x, backend="cpu"), x)
        print(psutil.Process().num_threads() - before)
    """
    result = python("-c", program)
    assert (result.returncode, result.stdout, result.stderr) == (0, f"{started}\n", "")


def test_a_thread_with_a_small_stack(instruction_set):
    """Each thread also frees its working memory as it ends, through a destructor in the DLL."""
    jobs = [attention_job("causal", True), attention_job("decode-split", False), delta_rule_job()]
    results = []
    thread = threading.Thread(target=lambda: results.extend(bits(job()) for job in jobs))
    before = threading.stack_size(256 << 10)
    thread.start()
    threading.stack_size(before)
    thread.join()
    assert results == [bits(job()) for job in jobs]


def test_offsets_beyond_32_bits():
    """`long` has 32 bits here. The pages between the two sequences are never touched."""
    k = torch.empty(2**32 + 2**12, dtype=torch.bfloat16).as_strided((2, 64, 1, 64), (2**32, 64, 64, 1)).normal_()
    for q in torch.randn(2, 1, 1, 64).bfloat16(), torch.randn(2, 64, 1, 64).bfloat16():
        far, near = (fa.flash_attn_func(q, x, x, backend="cpu") for x in (k, k.contiguous()))
        assert torch.equal(far, near)


def test_run_redirects_cuda_and_returns_the_code_of_a_crash():
    program = """if True:
        import ctypes, flash_attn, torch
        q = torch.ones(1, 8, 1, 64, dtype=torch.float16, device="cuda")
        print(flash_attn.flash_attn_func(q, q, q).mean().item(), torch.cuda.mem_get_info()[1] > 0, flush=True)
        ctypes.windll.kernel32.ExitProcess(0xC0000005)
    """
    result = python("-m", "flash_attn_compat", "run", "--redirect-cuda", "-c", program)
    assert (result.returncode, result.stdout) == (0xC0000005, "1.0 True\n"), result.stderr


def test_run_outlasts_ctrl_c_and_starts_a_batch_file(tmp_path):
    """Ctrl-C is raised in `run` while its program is under way. The program must be left to finish."""
    batch = write(tmp_path, "my job.bat", "@exit 7")
    program = """if True:
        import signal, subprocess, sys
        from flash_attn_compat._tools.cli import run
        wait = subprocess.Popen.wait
        subprocess.Popen.wait = lambda self, timeout=None: signal.raise_signal(signal.SIGINT) or wait(self, timeout)
        sys.exit(run.main(sys.argv[1:]))
    """
    result = python("-c", program, batch)
    assert result.returncode == 7, result.stderr


def test_run_finds_commands_in_the_scripts_folder():
    """Outside a virtual environment, that is not the folder of python.exe."""
    script = Path(write(Path(sys.prefix), "Scripts/train-it.bat", "@exit 0"))
    try:
        assert Path(run._find("train-it")) == script
    finally:
        script.unlink()
