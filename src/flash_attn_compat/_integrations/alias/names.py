"""Which of our modules answer to which of flash-attn's names. Ours are given relative to `flash_attn_compat`."""

from pathlib import Path

FA2_VERSION = "2.8.3"  # callers compare it as a string, so it has to look like upstream's
FA3_VERSION = "3.0.0"
PACKAGE = Path(__file__).parents[2]

Table = dict[str, tuple[str, ...]]  # for each name, the modules of ours that fill it

_OWN = "_integrations.alias.modules"
_SAME_PATH = """
    bert_padding flash_attention flash_attn_interface flash_attn_triton
    cute cute.block_sparsity cute.interface
    layers layers.patch_embed layers.rotary
    losses losses.cross_entropy
    modules modules.block modules.embedding modules.mha modules.mlp
    ops ops.activations ops.fused_dense ops.layer_norm ops.rms_norm
    ops.triton ops.triton.cross_entropy ops.triton.layer_norm ops.triton.layernorm ops.triton.mlp ops.triton.rotary
    utils utils.benchmark utils.distributed utils.generation utils.pretrained utils.torch
"""
_CONVERTERS = ("baichuan", "bigcode", "btlm", "falcon", "gpt_neox", "gptj", "llama", "opt")
_OPTIONAL_EXTENSIONS = ("dropout_layer_norm", "fused_dense_lib", "rotary_emb", "xentropy_cuda_lib")

FA2: Table = {
    "flash_attn": (),
    **{f"flash_attn.{path}": (path,) for path in _SAME_PATH.split()},
    "flash_attn.models": (),
    **{f"flash_attn.models.{family}": (f"{_OWN}.checkpoints",) for family in _CONVERTERS},
}
FA2_EXTENSION: Table = {"flash_attn_2_cuda": ("flash_attn_interface._extension",)}
FA3: Table = {
    "flash_attn_3": (),
    "flash_attn_3.flash_attn_interface": ("fa3",),
    "flash_attn_interface": ("fa3",),
}

# These give way to any other module of their name.
FALLBACKS: Table = {
    **{name: (f"{_OWN}.extensions.{name}",) for name in _OPTIONAL_EXTENSIONS},
    **{f"flash_attn.models.{name}": (f"{_OWN}.models",) for name in ("bert", "gpt", "vit")},
    "vllm_flash_attn": (f"{_OWN}.vllm_package",),
    "vllm_flash_attn.flash_attn_interface": (f"{_OWN}.vllm_package",),
}
FA3_FALLBACKS: Table = {"flash_attn_3._C": (f"{_OWN}.fa3_ops",), "flash_attn_3_cuda": ("fa3._extension",)}


def is_package(name: str, table: Table) -> bool:
    return any(other.startswith(f"{name}.") for other in table)


def source_file(sources: tuple[str, ...]) -> Path:
    path = PACKAGE.joinpath(*(sources[0].split(".") if sources else ()))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
