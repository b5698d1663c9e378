"""`provide` with uv, and with transformers in a program that never names us."""

import subprocess

from uv import find_uv_bin

from tests.support.programs import Environment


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
