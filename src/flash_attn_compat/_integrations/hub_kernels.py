"""The Hub's flash-attn kernels, which programs load through the `kernels` package and not by `import flash_attn`."""

import warnings
from functools import wraps
from importlib import import_module
from types import ModuleType
from typing import Any

_FA2, _FA3, _FA4 = "..flash_attn_interface", "..fa3", "..cute.interface"
_OURS = {
    "kernels-community/flash-attn": _FA2,
    "kernels-community/flash-attn2": _FA2,
    "kernels-community/aiter-flash-attn": _FA2,
    "kernels-community/metal-flash-sdpa": _FA2,
    "kernels-community/flash-attn3": _FA3,
    "kernels-community/vllm-flash-attn3": _FA3,
    "varunneal/flash-attention-3": _FA3,
    "kernels-community/flash-attn4": _FA4,
}
STOOD_IN: set[str] = set()


def serve_hub_kernels(kernels: Any) -> None:
    """Where the Hub has no build for this machine, or cannot be reached, `get_kernel` gives our functions."""
    get_from_hub = kernels.get_kernel

    @wraps(get_from_hub)
    def get_kernel(repo_id: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return get_from_hub(repo_id, *args, **kwargs)
        except Exception as error:  # its type depends on the releases of kernels and of the HTTP client
            if repo_id not in _OURS:
                raise
            message = f"flash_attn_compat stands in for {repo_id}, which could not be loaded from the Hub: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        STOOD_IN.add(repo_id)
        return _kernel(repo_id)

    kernels.get_kernel = get_kernel
    if has_on_hub := getattr(kernels, "has_kernel", None):

        @wraps(has_on_hub)
        def has_kernel(repo_id: str, *args: Any, **kwargs: Any) -> bool:
            return repo_id in _OURS or bool(has_on_hub(repo_id, *args, **kwargs))

        kernels.has_kernel = has_kernel


def _kernel(repo_id: str) -> ModuleType:
    interface, kernel = import_module(_OURS[repo_id], __package__), ModuleType(repo_id)
    vars(kernel).update({key: value for key, value in vars(interface).items() if not key.startswith("__")})
    vars(kernel).update(flash_attn_interface=interface, interface=interface)
    return kernel
