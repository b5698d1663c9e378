"""`provide`. tests/vendors/frameworks tries it with uv and transformers."""

import errno
import itertools
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from flash_attn_compat._integrations.pip.placeholder import KEPT
from flash_attn_compat._integrations.pip.releases import wanted_in
from flash_attn_compat._tools import cli
from tests.support.programs import Environment, write


@pytest.fixture
def env(tmp_path, monkeypatch, sandbox):
    """`provide` installs there when this process runs it."""
    env = Environment(tmp_path / "mon répertoire 环境")
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(env.site))
    monkeypatch.chdir(tmp_path)
    return env


def test_pip_is_satisfied_and_uninstalls_it(env):
    before = env.files()
    assert cli.main(["provide", "--version", "2.5.8"]) == cli.main(["provide"]) == cli.main(["provide", "--fa3"]) == 0
    assert [path.name for path in env.site.glob("*.dist-info")] == ["flash_attn-2.8.3.dist-info"]
    assert "already satisfied" in env.run("-m", "pip", "install", "--no-index", "flash-attn==2.8.3")
    env.run("-m", "pip", "install", "--no-index", "--upgrade", "flash-attn<2.8")
    assert [path.name for path in env.site.glob("*.dist-info")] == ["flash_attn-2.7.4.post1.dist-info"]
    assert (env.site / KEPT).read_text() == "fa2,fa3"
    env.run("-m", "pip", "uninstall", "--yes", "flash-attn")
    assert env.files() == before


def test_a_new_python_has_the_alias_and_knows_that_it_is_not_real(env):
    cli.main(["provide", "--version", "2.6.3+cu12", "--fa3"])
    program = """
        import sys
        from importlib import metadata
        assert "flash_attn_compat._integrations" not in sys.modules
        assert metadata.version("flash_attn_3") and "torch" not in sys.modules
        import flash_attn, flash_attn_compat._tools.cli
        from flash_attn.bert_padding import unpad_input
        from flash_attn_compat._core.real_flash_attn import import_real, real_version
        assert flash_attn.flash_attn_func is flash_attn_compat.flash_attn_func
        assert (flash_attn.__version__, metadata.version("flash_attn")) == ("2.6.3", "2.6.3+cu12")
        assert "not the real flash-attn" in metadata.metadata("flash-attn")["Summary"]
        assert unpad_input.__name__ == "unpad_input_legacy"
        assert real_version("flash-attn") is None
        try:
            import_real("flash_attn")
        except ModuleNotFoundError:
            flash_attn_compat._tools.cli.main(["info"])
    """
    shown = env.run("-c", program)
    assert "flash-attn 2.6.3+cu12" in shown and "installed, with --fa3;" in shown
    assert "flash_attn  unavailable" in shown


def test_a_running_python_gets_the_alias_without_a_restart(env, monkeypatch):
    cli.main(["provide"])
    monkeypatch.syspath_prepend(env.site)
    from flash_attn.layers.rotary import RotaryEmbedding

    assert RotaryEmbedding.__module__ == "flash_attn_compat.layers.rotary"
    assert sys.modules["flash_attn"].__version__ == "2.8.3"


def test_python_starts_quietly_once_our_package_is_gone(env):
    cli.main(["provide"])
    (env.site / "main.pth").unlink()
    assert subprocess.run([env.python, "-I", "-c", "pass"], capture_output=True).stderr == b""
    assert b"which is missing" in subprocess.run([env.python, "-Ic", "import flash_attn"], capture_output=True).stderr


@pytest.mark.parametrize(
    ("name", "text"),
    [("flash_attn-2.7.4.dist-info/METADATA", "Name: flash_attn\nVersion: 2.7.4"), ("flash_attn/__init__.py", "")],
)
def test_it_refuses_to_replace_a_real_flash_attn(env, monkeypatch, capsys, name, text):
    write(env.site, name, text)
    monkeypatch.syspath_prepend(env.site)
    before = env.files()
    assert cli.main(["provide"]) == 1
    assert "a real flash-attn is installed" in capsys.readouterr().err
    assert env.files() == before


@pytest.mark.parametrize("step", ["pathlib.Path.mkdir", "pathlib.Path.write_bytes"])
def test_it_changes_nothing_where_it_cannot_write(env, monkeypatch, capsys, step):
    def refuse(*args, **kwargs):  # file modes would not stop root
        raise PermissionError(errno.EACCES, "Permission denied")

    before = env.files()
    with monkeypatch.context() as patch:
        patch.setattr(step, refuse)
        assert cli.main(["provide"]) == 1
    assert f"cannot write to {env.site} (Permission denied)" in capsys.readouterr().err
    assert env.files() == before


@pytest.mark.parametrize("version", ["latest", "", "3.0.0", "../2"])
def test_a_bad_version_is_refused(env, capsys, version):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["provide", "--version", version])
    assert "argument --version" in capsys.readouterr().err


def test_beside_a_real_flash_attn_that_cannot_be_imported(env, monkeypatch):
    write(env.site, "flash_attn-2.5.8+cu12.dist-info/METADATA", "Name: flash_attn\nVersion: 2.5.8+cu12")
    write(env.site, "flash_attn/__init__.py", "raise ImportError('libcudart.so.12')")
    monkeypatch.syspath_prepend(env.site)
    before = env.files()
    assert (cli.main(["provide", "--version", "2.8.3"]), env.files()) == (1, before)
    assert cli.main(["provide", "--redirect-cuda"]) == 0
    program = "import flash_attn, torch; print(flash_attn.__version__, torch.ones(1).cuda().is_cuda)"
    assert env.run("-c", program) == "2.5.8 True\n"
    assert (cli.main(["provide", "--undo"]), env.files()) == (0, before)


def test_an_interrupted_one_leaves_a_python_that_starts(env, monkeypatch):
    before, replace = env.files(), Path.replace
    for steps in itertools.count():

        def interrupted(*paths, left=iter(range(steps))):  # noqa: B008
            if next(left, None) is None:
                raise KeyboardInterrupt
            return replace(*paths)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", interrupted)
            status = cli.main(["provide"])
        assert subprocess.run([env.python, "-c", "pass"], capture_output=True).stderr == b""
        assert (cli.main(["provide"]), cli.main(["provide", "--undo"]), env.files()) == (0, 0, before)
        if status == 0:
            break
    assert steps > 3


def test_the_placeholder_of_release_0_1_still_works_and_is_replaced(env):
    before = env.files()
    shutil.unpack_archive(Path(__file__).with_name("placeholder-0.1.zip"), env.site)
    program = "import flash_attn; print(flash_attn.__version__, flash_attn.flash_attn_func.__module__)"
    result = subprocess.run([env.python, "-c", program], capture_output=True, text=True)
    assert result.stdout.startswith("2.7.4 flash_attn_compat.") and not result.stderr
    assert (cli.main(["provide"]), cli.main(["provide", "--undo"]), env.files()) == (0, 0, before)


@pytest.mark.parametrize(
    ("name", "text", "version"),
    [
        ("uv.lock", '[[package]]\r\nname = "flash-attn"\r\nversion = "2.7.3"', "2.7.3"),
        ("pyproject.toml", 'dependencies = ["torch", "flash-attn>=2.5, <2.7; os_name == \'posix\'"]', "2.6.3"),
        ("pyproject.toml", 'dependencies = ["flash-attn (>=2.8)"]', "2.8.3.post2"),
        ("requirements.txt", "# flash-attn==2.1.0\nFlash_Attn == 2.5.8+cu12  # fast", "2.5.8+cu12"),
        ("requirements-gpu.txt", "flash-attn==2.4.2 --no-build-isolation", "2.4.2"),
        ("requirements.txt", "flash-attn-compat==1.0.0\nring-flash-attn\nflash-attn @ file:///x.whl", None),
    ],
)
def test_the_version_that_a_project_asks_for(tmp_path, name, text, version):
    (tmp_path / name).write_bytes(text.encode())
    assert wanted_in(tmp_path) == (version and (version, tmp_path / name))
