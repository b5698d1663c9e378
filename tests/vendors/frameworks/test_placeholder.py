"""`provide` with uv, and with transformers in a program that never names us."""

import os
import shutil
import subprocess

from uv import find_uv_bin

from tests.support.programs import Environment, write


def test_uv_is_satisfied_and_transformers_runs(tmp_path):
    env = Environment(tmp_path / "mon répertoire")

    def uv_pip(*arguments):
        command = [find_uv_bin(), "--offline", "--no-cache", "pip", *arguments, "--python", env.python]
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


def test_uv_syncs_a_project_without_building(tmp_path):
    """Its index has a source release that cannot be built, like the real one without CUDA."""
    env = Environment(tmp_path / ".venv")
    metadata = "Metadata-Version: 2.2\nName: flash_attn\nVersion: 2.7.3\nRequires-Dist: torch; extra == 'x'"
    write(tmp_path, "flash_attn-2.7.3/PKG-INFO", metadata)
    write(tmp_path, "flash_attn-2.7.3/setup.py", "raise OSError('no CUDA')")
    shutil.make_archive(tmp_path / "index/flash_attn-2.7.3", "gztar", tmp_path, "flash_attn-2.7.3")
    project = """
        project = { name = "app", version = "1", requires-python = ">=3.10", dependencies = ["flash-attn==2.7.3"] }
        tool.uv = { no-index = true, find-links = ["index"] }
    """
    write(tmp_path, "pyproject.toml", project)
    settings = {"cwd": tmp_path, "env": os.environ | {"UV_OFFLINE": "1", "UV_NO_CACHE": "1"}, "check": True}
    subprocess.run([env.python, "-m", "flash_attn_compat", "run", find_uv_bin(), "sync"], **settings)
    program = "import flash_attn; assert flash_attn.__version__ == '2.7.3'"
    subprocess.run([find_uv_bin(), "run", "python", "-c", program], **settings)
