"""`provide` and `run` with uv and poetry, and transformers in a program that never names us."""

import functools
import http.server
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.support.programs import Environment, write

UV, POETRY = find_uv_bin(), str(Path(sys.prefix).with_name("poetry") / "bin/poetry")
OURS = ".venv/bin/python", "-m", "flash_attn_compat"


def test_uv_is_satisfied_and_transformers_runs(tmp_path):
    env = Environment(tmp_path / "mon répertoire")

    def uv_pip(*arguments):
        command = [UV, "--offline", "--no-cache", "pip", *arguments, "--python", env.python]
        subprocess.run(command, check=True)

    before = env.files()
    env.run("-m", "flash_attn_compat", "provide")
    uv_pip("install", "--no-index", "flash-attn==2.8.3", "flash_attn>=2.6")
    program = """
        import torch
        from transformers import AutoModel, LlamaConfig
        config = LlamaConfig(vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
        model = AutoModel.from_config(config, attn_implementation="flash_attention_2")
        from flash_attn_compat import explain
        assert explain(model, torch.tensor([[1, 2, 3]])).backend
    """
    env.run("-c", program)
    uv_pip("uninstall", "flash-attn")
    assert env.files() == before


class Project:
    """It has no lock file, and needs flash-attn through a library. Its index has mocks that cannot be built."""

    def __init__(self, folder, url):
        self.folder, self.url, self.env = folder, url, Environment(folder / ".venv")
        for version in "2.5.8", "2.8.3.post2":
            release = folder / f"flash_attn-{version}"
            static = "2.2\nRequires-Dist: needed" if version > "2.7" else "2.1"
            write(release, "PKG-INFO", f"Metadata-Version: {static}\nName: flash_attn\nVersion: {version}\n")
            write(release, "flash_attn.egg-info/requires.txt", "needed")
            write(
                release, "pyproject.toml", 'build-system = {requires = [], build-backend = "b", backend-path = ["."]}'
            )
            write(release, "b.py", "raise OSError('the mock was built')")
            shutil.make_archive(folder / "index/flash-attn" / release.name, "gztar", folder, release.name)
        self.wheel("needed")

    def wheel(self, name, requirement="absent; extra == 'x'"):
        root, info = self.folder / name, f"{name}-1.dist-info"
        write(root / info, "METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\nRequires-Dist: {requirement}")
        write(root / info, "WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        write(root / info, "RECORD", "")
        archive = Path(shutil.make_archive(self.folder / "index" / name / f"{name}-1-py3-none-any", "zip", root))
        archive.rename(archive.with_suffix(".whl"))

    def require(self, requirement, settings=""):
        self.wheel("library", requirement)
        project = f"""
            project = {{name = "app", version = "1", requires-python = ">=3.10", dependencies = ["library"]}}
            tool.poetry = {{package-mode = false, source = [{{name = "mock", url = "{self.url}"}}]}}
            {settings}
        """
        write(self.folder, "pyproject.toml", project)

    def call(self, *command, status=0):
        settings = {f"POETRY_{kind}_DIR": str(self.folder / kind) for kind in ("CACHE", "CONFIG", "DATA")} | {
            "POETRY_KEYRING_ENABLED": "false",
            "UV_CACHE_DIR": str(self.folder / "cache"),
            "UV_DEFAULT_INDEX": self.url,
            "UV_PYTHON_DOWNLOADS": "never",
            "VIRTUAL_ENV": str(self.folder / ".venv"),
        }
        result = subprocess.run(command, cwd=self.folder, env=os.environ | settings, capture_output=True, text=True)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr

    def placeholder(self):
        return self.env.run("-c", "from importlib.metadata import version; print(version('flash_attn'), end='')")


@pytest.fixture
def project(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "index")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield Project(tmp_path, f"http://127.0.0.1:{server.server_port}/")
        server.shutdown()


@pytest.mark.parametrize(
    "command",
    [
        [UV, "sync"],
        [UV, "run", "python", "-V"],
        ["sh", "-c", f"'{UV}' lock && '{UV}' pip install library"],
        [POETRY, "install"],
    ],
)
def test_an_installer_under_run_gets_a_placeholder_that_no_cache_gives_again(project, command):
    project.require("flash-attn<2.6")
    project.call(*OURS, "run", *command)
    assert project.placeholder() == "2.5.8"
    (lock,) = project.folder.glob("*.lock")
    assert 'name = "needed"' in lock.read_text() and "compat" not in lock.read_text()
    plain = [POETRY, "install"] if POETRY in command else [UV, "sync", "--locked"]
    project.call(*plain)
    project.call(*OURS, "provide", "--undo")
    assert "the mock was built" in project.call(*plain, status=1)


@pytest.mark.parametrize(
    ("command", "requirement", "settings", "version"),
    [
        ([UV, "sync"], "flash-attn", "", "2.8.3.post2"),
        ([POETRY, "install"], "flash-attn>=2.5", "", "2.8.3.post2"),
        ([UV, "sync"], "flash-attn<2.6", "tool.uv.no-build-isolation = true", "2.5.8"),
    ],
)
def test_an_installer_after_provide(project, command, requirement, settings, version):
    project.require(requirement, settings)
    project.call(*OURS, "provide")
    project.call(*command)
    assert project.placeholder() == version


def test_a_real_build_in_the_cache_is_not_lost(project):
    project.require("flash-attn<2.6")
    project.call(*OURS, "run", UV, "lock")
    (sources,) = project.folder.glob("cache/sdists-*/**/2.5.8/*/src")
    write(sources.parent, "flash_attn-2.5.8-cp39-cp39-linux_x86_64.whl", "")
    assert "provide --version 2.5.8" in project.call(*OURS, "run", "sh", "-c", f"'{UV}' sync", status=1)
    assert list(sources.parent.parent.glob("revision.*"))
