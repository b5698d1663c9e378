"""What an alias module holds: our very functions, so calls pay nothing, and from a real flash-attn what we lack."""

from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from packaging.version import Version

from ..._backends.real_flash_attn import import_real
from ..._upstream import torch_ops
from ..._upstream.earlier_passes import as_in_release
from ..placeholder import placeholder_version
from .fused import FUSED_MODULES, by_device
from .names import FA2_VERSION, FA3_VERSION, PACKAGE, module_name

_PRIVATE_PASSES = [f"_flash_attn{layout}_{way}" for layout in ("", "_varlen") for way in ("forward", "backward")]
_FA4_PASSES = ("_flash_attn_fwd", "_flash_attn_bwd")  # the real ones take options that ours lack


def fill(module: ModuleType, *, has_real: bool, legacy_unpad: bool) -> None:
    """The module is one of its own, so that whoever patches it leaves ours alone."""
    name, file, names = module.__name__, Path(str(module.__file__)), vars(module)
    real = _real(name) if has_real else None
    if file != PACKAGE / "__init__.py":
        ours = import_module(module_name(file))
        names.update({key: vars(ours)[key] for key in ("__all__", "__doc__", "__getattr__") if key in vars(ours)})
        for key in _names(ours).keys() | (_names(real).keys() if real else set()):  # some of ours come from __getattr__
            names[key] = _choose(name, key, getattr(ours, key, None), getattr(real, key, None))
    elif real is not None:
        names.update(_names(real))

    version = placeholder_version() or FA2_VERSION
    before_2_7 = Version(version) < Version("2.7")
    if name == "flash_attn.flash_attn_interface" and before_2_7:
        names.update({key: as_in_release(names[key], Version(version).minor) for key in _PRIVATE_PASSES})
    if name == "flash_attn":
        names["__version__"] = version
        interface = import_module("flash_attn.flash_attn_interface")
        names.update({key: getattr(interface, key) for key in interface.__all__ if key.startswith("flash_attn_")})
    elif name == "flash_attn.flash_attn_interface" and real is None:
        torch_ops.register()
    elif name in ("flash_attn_3", "flash_attn_interface"):
        names["__version__"] = FA3_VERSION
    elif name == "flash_attn.bert_padding" and (legacy_unpad or before_2_7):
        names["unpad_input"] = names["unpad_input_legacy"]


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
