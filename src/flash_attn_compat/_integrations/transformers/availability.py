"""Under the alias, transformers' flash attention needs no GPU. This imports no torch until its models do."""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from types import ModuleType

from ..after_import import after_import
from .names import OUR_NAME
from .versions import OLDEST_FOR_ALIAS, OLDEST_FOR_OUR_NAME, UnknownVersion, check_version, release


def serve_transformers(*generations: int) -> None:
    """Make `attn_implementation="flash_attention_N"` work for each N given, where transformers has that name."""
    after_import("transformers.utils.import_utils", partial(_patch, _report_available, generations))
    after_import("transformers.modeling_utils", partial(_patch, _accept_any_device, generations))


def _patch(patch: Callable[[ModuleType, int], None], generations: tuple[int, ...], module: ModuleType) -> None:
    try:
        check_version(OLDEST_FOR_ALIAS)
        for generation in generations:
            patch(module, generation)
    except UnknownVersion as error:
        # Raising would break `import transformers` for a model that needs only the alias.
        warnings.warn(
            f"flash_attn_compat leaves transformers as it is. {error} `import flash_attn` is served all the same.",
            RuntimeWarning,
            stacklevel=1,
        )


def _report_available(import_utils: ModuleType, generation: int) -> None:
    """Many modules may hold the function by now, so it is its body that changes."""
    import inspect

    if available := getattr(import_utils, f"is_flash_attn_{generation}_available", None):
        inspect.unwrap(available).__code__ = (lambda *args, **kwargs: True).__code__
    for name, function in vars(import_utils).items():
        if ("flash_attn" in name or name == "_package_distribution_mapping") and hasattr(function, "cache_clear"):
            function.cache_clear()


def _accept_any_device(modeling_utils: ModuleType, generation: int) -> None:
    if not hasattr(sys.modules["transformers.utils.import_utils"], f"is_flash_attn_{generation}_available"):
        return
    if release() < (4, 54):
        from .older import serve_flash_attention

        serve_flash_attention(modeling_utils, generation)
        return
    from .registration import serve

    serve(f"flash_attention_{generation}")
    if release() >= OLDEST_FOR_OUR_NAME:
        serve(OUR_NAME)
