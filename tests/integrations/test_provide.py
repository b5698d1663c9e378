"""`provide`. tests/vendors/frameworks tries it with uv and transformers."""

import errno
import subprocess
import sys
import sysconfig

import pytest

from flash_attn_compat._tools import cli
from tests.support.programs import Environment, write


@pytest.fixture
def env(tmp_path, monkeypatch, sandbox):
    """`provide` installs there when this process runs it."""
    env = Environment(tmp_path / "mon répertoire 环境")
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(env.site))
    return env


def test_pip_is_satisfied_and_uninstalls_it(env):
    before = env.files()
    assert cli.main(["provide", "--version", "2.5.8"]) == cli.main(["provide"]) == cli.main(["provide"]) == 0
    assert [path.name for path in env.site.glob("*.dist-info")] == ["flash_attn-2.8.3+compat.dist-info"]
    assert "already satisfied" in env.run("-m", "pip", "install", "--no-index", "flash-attn==2.8.3")
    env.run("-m", "pip", "uninstall", "--yes", "flash-attn")
    assert env.files() == before


def test_a_new_python_has_the_alias_and_knows_that_it_is_not_real(env):
    cli.main(["provide", "--version", "2.6.3"])
    program = """
        import sys
        from importlib import metadata
        assert "torch" not in sys.modules
        import flash_attn, flash_attn_compat._tools.cli
        from flash_attn.bert_padding import unpad_input
        from flash_attn_compat._backends.real_flash_attn import import_real, real_version
        assert flash_attn.flash_attn_func is flash_attn_compat.flash_attn_func
        assert (flash_attn.__version__, metadata.version("flash_attn")) == ("2.6.3", "2.6.3+compat")
        assert "not the real flash-attn" in metadata.metadata("flash-attn")["Summary"]
        assert unpad_input.__name__ == "unpad_input_legacy"
        assert real_version("flash-attn") is None
        try:
            import_real("flash_attn")
        except ModuleNotFoundError:
            flash_attn_compat._tools.cli.main(["info"])
    """
    shown = env.run("-c", program)
    assert "flash-attn 2.6.3+compat" in shown and "flash-attn is the placeholder" in shown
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


@pytest.mark.parametrize("version", ["latest", "", "2.8.3+cu12", "../2"])
def test_a_bad_version_is_refused(env, capsys, version):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["provide", "--version", version])
    assert "argument --version" in capsys.readouterr().err
