"""`run`, and the child processes that inherit its options."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
import torch

from flash_attn_compat import install
from flash_attn_compat._integrations import options
from flash_attn_compat._integrations.alias.names import PACKAGE
from flash_attn_compat._tools.cli import run
from tests.support.programs import Environment, python, write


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
        ("--fa4 x.py", "--fa4; the options are --fa3, "),
        ("no-such-tool serve", "no file or command named 'no-such-tool'"),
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
def test_run_leaves_the_programs_own_flags_alone(sandbox, monkeypatch, tmp_path, argv):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, "x.py", "")
    started = []
    monkeypatch.setattr(os, "execv", lambda program, command: started.extend(command))
    first, *rest = argv.split()
    run.main([first, *rest])
    assert started == [*([shutil.which("sh")] if first == "sh" else [sys.executable, first]), *rest]


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such scripts")
def test_run_takes_a_program_by_its_path(tmp_path):
    os.chmod(script := write(tmp_path, "train", "#!/bin/sh\nexit 7"), 0o755)
    for words in [script], [shutil.which("sh"), script]:
        assert python("-m", "flash_attn_compat", "run", *words).returncode == 7
    other = Environment(tmp_path.resolve() / "other").python
    os.chmod(tool := write(other.parent, "tool", f"#!{other}\nimport sys; print(sys.executable)"), 0o755)
    assert python("-m", "flash_attn_compat", "run", tool).stdout == f"{other}\n"


@pytest.mark.parametrize("option", ["--fa3", "--redirect-cuda", "--redirect-cuda=cpu"])
def test_run_does_not_import_torch(option):
    result = python("-X", "importtime", "-m", "flash_attn_compat", "run", option, "-c", "pass")
    assert result.returncode == 0 and "flash_attn_compat" in result.stderr and " torch\n" not in result.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="nothing is redirected")
def test_the_redirection_starts_whole_and_does_not_wait_for_our_kernels():
    """`from . import module` in its folder would import the whole package."""
    program = "import sys, torch.utils._device; print('flash_attn_compat' in sys.modules, torch.ones(1).cuda().is_cuda)"
    result = python("-m", "flash_attn_compat", "run", "--redirect-cuda", "-Werror::RuntimeWarning", "-c", program)
    assert result.stdout == "False True\n", result.stderr


def test_the_summary_counts_beside_verify_mode(monkeypatch):
    monkeypatch.setenv("FLASH_ATTN_COMPAT_VERIFY", "1")
    program = (
        "import torch; from flash_attn import flash_attn_func; x = torch.ones(1, 2, 1, 8)\n"
        "for q in x, x, x / 0: flash_attn_func(q, x, x, backend='vanilla')"
    )
    shown = python("-m", "flash_attn_compat", "run", "--summary", "-c", program).stderr
    assert "call 3 failed verification" in shown and "3 calls of attention on vanilla (cpu, float32)" in shown


@pytest.mark.parametrize(
    "child", ["pass", "import flash_attn_compat as f, torch; f.flash_attn_func(*torch.ones(3, 1, 2, 1, 8))"]
)
def test_a_launcher_says_that_nothing_was_served_only_if_that_holds_for_its_children(child):
    launcher = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    (line,) = python("-m", "flash_attn_compat", "run", "--summary", "-c", launcher).stderr.splitlines()
    assert ("no calls" if child == "pass" else "1 call of attention") in line


def test_an_option_that_takes_names(sandbox, monkeypatch, capsys):
    served = []
    monkeypatch.setitem(options.OPTIONS, "fruit", options.Option("--eat", "", served.append, ("fig", "star_fruit")))
    monkeypatch.setattr(os, "execv", lambda *command: None)
    run.main(["--eat", "fig", "--eat=Star-Fruit,fig", __file__])
    install()
    assert served == [["fig", "star_fruit"]]
    with pytest.raises(SystemExit, match="2"):
        run.main(["--eat", "nut", "x.py"])
    assert "'nut'; the known ones are fig, star_fruit" in capsys.readouterr().err


@pytest.mark.parametrize(("given", "message"), [({"fa4": True}, "options are fa3, "), ({"fa3": "no"}, "fa3 must be")])
def test_install_refuses_a_bad_option_and_changes_nothing(sandbox, given, message):
    before = list(sys.meta_path), dict(os.environ)
    with pytest.raises(TypeError, match=message):
        install(legacy_unpad=True, **given)
    assert before == (sys.meta_path, dict(os.environ))


@pytest.mark.skipif(sys.version_info < (3, 11) or sys.platform != "linux", reason="how to make such a Python")
@pytest.mark.parametrize("words", [["-s", "main.py"], ["-ummain"], ["-c", "import sys; print('2.8.3', sys.argv[1:])"]])
def test_run_in_a_python_with_a_pth_file(tmp_path, words):
    embedded, library = shutil.copy(os.path.realpath(sys.executable), tmp_path / "python"), sysconfig.get_path("stdlib")
    folders = library, f"{library}/lib-dynload", sysconfig.get_path("purelib"), str(PACKAGE.parent), "."
    write(tmp_path, "python._pth", "\n".join([*folders, "import site"]))
    program = """
        import multiprocessing, sys
        from importlib.metadata import version
        assert version("flash_attn")
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(version, ["flash_attn"]), sys.argv[1:])
    """
    write(tmp_path, "main.py", program)
    command = [embedded, "-m", "flash_attn_compat", "run", *words, "-m"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert result.stdout == "2.8.3 ['-m']\n", result.stderr
