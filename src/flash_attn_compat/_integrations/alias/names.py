"""Which of our modules answers to which of flash-attn's names."""

from pathlib import Path

FA2_VERSION = "2.8.3"  # callers compare it as a string, so it has to look like upstream's
FA3_VERSION = "3.0.0"
PACKAGE = Path(__file__).parents[2]

# All that we have in these lies at upstream's paths, and so does each module of ours whose name starts with flash_.
_MIRRORED = ("bert_padding", "cute", "layers", "losses", "modules", "ops", "utils")
# Modules outside the `flash_attn` package.
FA3 = {"flash_attn_interface": "fa3.py", "flash_attn_3": "__init__.py", "flash_attn_3.flash_attn_interface": "fa3.py"}
EXTENSION = {"flash_attn_2_cuda": "_upstream/fa2_extension.py"}
# Modules that give way to any other of their name, and their sources in `_upstream`.
_OPTIONAL_EXTENSIONS = ("dropout_layer_norm", "fused_dense_lib", "rotary_emb", "xentropy_cuda_lib")
FALLBACKS = {
    **{name: f"extensions.{name}" for name in _OPTIONAL_EXTENSIONS},
    **{f"flash_attn.models.{name}": "models" for name in ("bert", "gpt", "vit")},
    "vllm_flash_attn": "vllm_package",
    "vllm_flash_attn.flash_attn_interface": "vllm_package",
}
FA3_FALLBACKS = {"flash_attn_3._C": "fa3_ops", "flash_attn_3_cuda": "fa3_extension"}
_CONVERTERS = {"flash_attn.models": "__init__.py"} | {
    f"flash_attn.models.{family}": "_upstream/checkpoints.py"
    for family in ("baichuan", "bigcode", "btlm", "falcon", "gpt_neox", "gptj", "llama", "opt")
}


def our_file(name: str, outside: dict[str, str]) -> Path | None:
    """The source of upstream's module `name`, if we have it."""
    if file := outside.get(name) or _CONVERTERS.get(name):
        return PACKAGE / file
    top, *parts = name.split(".")
    if top != "flash_attn" or (parts and parts[0] not in _MIRRORED and not parts[0].startswith("flash_")):
        return None
    path = PACKAGE.joinpath(*parts)
    return next((file for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file()), None)


def module_name(file: Path) -> str:
    return ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
