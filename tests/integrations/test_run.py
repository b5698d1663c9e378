"""`run`, and the child processes that inherit its options."""

import os
import shutil
import sys

import pytest

from flash_attn_compat import install
from flash_attn_compat._tools.cli import run
from tests.support.programs import python, write


def test_children_inherit_the_alias_cheaply_and_keep_their_own_sitecustomize(sandbox, tmp_path):
    write(tmp_path, "sitecustomize.py", "MARK = 'theirs'")
    os.environ["PYTHONPATH"] += os.pathsep + str(tmp_path)
    install(fa3=True)
    program = """
        import multiprocessing, sitecustomize, sys
        from importlib.metadata import version
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(*pool.map(version, ["flash_attn", "flash_attn_3"]), sitecustomize.MARK, "torch" in sys.modules)
    """
    result = python(write(tmp_path, "main.py", program))
    assert result.stdout == "2.8.3 3.0.0 theirs False\n", result.stderr


def test_run_passes_arguments_and_the_exit_code(tmp_path):
    program = """
        import sys, torch
        from flash_attn.bert_padding import unpad_input
        print(__name__, sys.argv[1:], len(unpad_input(torch.ones(1, 1), torch.ones(1, 1))))
        sys.exit(7)
    """
    script = write(tmp_path, "main.py", program)
    result = python("-m", "flash_attn_compat", "run", "--legacy-unpad", script, "--fa3", "-h", "--", "a b")
    assert (result.returncode, result.stdout) == (7, "__main__ ['--fa3', '-h', '--', 'a b'] 4\n"), result.stderr


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("", "nothing to run"),
        ("--fa3", "nothing to run"),
        ("--fa4 x.py", "--fa4"),
        ("-I x.py", "-I stops"),
        ("-u -I x.py", "-I stops"),
        ("-Es x.py", "-E stops"),
        ("-W error -X dev -uSm x", "-S stops"),
        ("python -I x.py", "-I stops"),
    ],
)
def test_run_refuses_a_bad_command_line(sandbox, capsys, argv, message):
    with pytest.raises(SystemExit, match="2"):
        run.main(argv.split())
    assert message in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="it does not exec there")
@pytest.mark.parametrize(
    "argv", ["x.py -I", "-u -mIPython -E", "-c I -S", "-Wignore::ImportWarning x.py", "- -I", "sh -E"]
)
def test_run_leaves_the_programs_own_flags_alone(sandbox, monkeypatch, argv):
    started = []
    monkeypatch.setattr(os, "execv", lambda program, command: started.extend(command))
    first, *rest = argv.split()
    run.main([first, *rest])
    assert started == [*([shutil.which("sh")] if first == "sh" else [sys.executable, first]), *rest]
