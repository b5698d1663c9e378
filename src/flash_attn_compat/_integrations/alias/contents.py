"""What an alias module holds: our very functions, so calls pay nothing, and from a real flash-attn what we lack."""

from importlib import import_module
from types import ModuleType
from typing import Any

from packaging.version import Version

from ..._core.real_flash_attn import import_real, real_version
from ..pip.placeholder import kept_options, placeholder_version
from .fused import FUSED_MODULES, by_device
from .modules import torch_ops
from .names import FA2_VERSION, FA3_VERSION
from .releases import changed_in

_FA4_PASSES = ("_flash_attn_fwd", "_flash_attn_bwd")  # the real ones take options that ours lack


def fill(module: ModuleType, sources: tuple[str, ...], *, has_real: bool, legacy_unpad: bool) -> None:
    """The module is one of its own, so that whoever patches it leaves ours alone."""
    name, names = module.__name__, vars(module)
    real = _real(name) if has_real else None
    modules = [import_module(f"flash_attn_compat.{source}") for source in sources]
    ours = {key: value for source in modules for key, value in _names(source).items()}
    theirs = _names(real) if real else {}
    names.update({key: _choose(name, key, ours.get(key), theirs.get(key)) for key in ours | theirs})
    if modules:
        names.update({key: value for key, value in vars(modules[0]).items() if key in ("__all__", "__doc__")})

    version = _claimed_version()
    names.update(changed_in((version.major, version.minor, version.micro), name, names))
    if name == "flash_attn":
        names["__version__"] = version.public
        interface = import_module("flash_attn.flash_attn_interface")
        names.update({key: getattr(interface, key) for key in interface.__all__ if key.startswith("flash_attn_")})
    elif name == "flash_attn.flash_attn_interface" and real is None:
        torch_ops.register()
    elif name in ("flash_attn_3", "flash_attn_interface"):
        names["__version__"] = FA3_VERSION
    elif name == "flash_attn.bert_padding" and legacy_unpad:
        names["unpad_input"] = names["unpad_input_legacy"]


def _claimed_version() -> Version:
    """Where `provide` found a real flash-attn that cannot be imported, it is that one's."""
    return Version(placeholder_version() or (kept_options() and real_version("flash-attn")) or FA2_VERSION)


def _real(name: str) -> ModuleType | None:
    try:
        return import_real(name)
    except Exception:  # a build for another torch or CUDA raises all kinds, and ours serves in its place
        return None


def _names(module: ModuleType) -> dict[str, Any]:
    """Without a package's submodules, which the alias has to import for itself."""
    return {
        key: value
        for key, value in vars(module).items()
        if not key.startswith("__")
        and not (isinstance(value, ModuleType) and value.__name__ == f"{module.__name__}.{key}")
    }


def _choose(module: str, name: str, ours: Any, real: Any) -> Any:
    if real is None or real is ours:
        return ours
    if ours is None or getattr(ours, "is_unsupported", False) or isinstance(real, ModuleType):  # its extension
        return real
    real_on_cuda = module in FUSED_MODULES or name in _FA4_PASSES
    return by_device(module, name, ours, real) if real_on_cuda and callable(ours) else ours
