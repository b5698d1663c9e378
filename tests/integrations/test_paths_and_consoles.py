"""The commands, given paths with spaces and letters that the console cannot print."""

import json
import os
import subprocess
import sys

import pytest
import torch

import flash_attn_compat as fa
from tests.support.programs import Environment, write

NAME = "mes données 数据"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    (tmp_path / NAME).mkdir()
    return tmp_path / NAME


def command(*words, python=sys.executable):
    done = subprocess.run([python, "-m", "flash_attn_compat", *words], capture_output=True, encoding="cp1252")
    assert "Traceback" not in done.stderr, done.stderr
    return done


def test_run_with_children(folder):
    program = """
        import json, multiprocessing, subprocess, sys
        from importlib.metadata import version
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                spawned = pool.apply(version, ["flash_attn"])
            code = "from importlib.metadata import version; print(version('flash_attn'))"
            started = subprocess.check_output([sys.executable, "-c", code], text=True).strip()
            print(json.dumps([spawned, started, *sys.argv]))
    """
    words = [write(folder, f"{NAME}.py", program), NAME, 'a "quoted" word\\', ""]
    assert json.loads(command("run", *words).stdout) == ["2.8.3", "2.8.3", *words]


def test_replay_as_verify_mode_words_it(folder):
    q = torch.full((1, 1, 1, 8), torch.inf)
    with pytest.raises(fa.VerificationError) as caught, fa.verify(save=folder):
        exec(compile("fa.flash_attn_func(q, q, q)", f"{NAME}.py", "exec"), {"fa": fa, "q": q})
    arguments = str(caught.value).partition("run it again with: python ")[2]
    done = subprocess.run(f'"{sys.executable}" {arguments}', shell=os.name != "nt", capture_output=True)
    shown = done.stdout.decode("cp1252")
    assert "caller: mes données \\u6570\\u636e.py:1" in shown and "the saved result: FAILS" in shown, done.stderr


def test_provide(folder, monkeypatch):
    monkeypatch.chdir(folder)  # away from our own pyproject.toml, whose requirement would choose the version
    env = Environment(folder)
    assert command("provide", python=env.python).returncode == 0
    assert env.run("-c", "from importlib.metadata import version; print(version('flash_attn'))") == "2.8.3\n"


def test_bench(folder):
    plot = folder / f"{NAME}.svg"
    done = command("bench", "--quick", "--peer", "SDPA", "--plot", plot, "train")
    assert done.returncode == 0 and "| train" in done.stdout
    assert "train vs SDPA" in plot.read_text(encoding="utf-8")
