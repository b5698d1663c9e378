"""`install()`, and what a new Python does under `run` or after `provide`."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from . import options
from .after_import import before_import
from .alias.late import warn_if_late
from .hints import hint_on_crash
from .pip.placeholder import STARTUP, has_real_package, kept_options


def install(
    *,
    fa3: bool = False,
    legacy_unpad: bool = False,
    packages: Sequence[str] = (),
    sdpa: bool = False,
    redirect_cuda: bool | str = False,
    vllm: bool = False,
    summary: bool = False,
    **unknown: Any,
) -> None:
    """Make `import flash_attn` give this package, in this process and in the Python processes that it starts.

    Call it before importing the code that uses flash-attn. Calling it again changes nothing but to turn on an option.

    fa3: serve FlashAttention-3's `flash_attn_interface` and `flash_attn_3` too.
    legacy_unpad: `flash_attn.bert_padding.unpad_input` returns four values, as it did before 2.7.
    packages: also serve the attention of these, among "xformers", "sageattention" and "block_sparse_attn".
    sdpa: run PyTorch's own attention functions and modules on our CPU kernels.
    redirect_cuda: on a machine without CUDA, send what the program puts on `cuda` to the best device there is, or to
        the one that this names, such as "cpu".
    vllm: vLLM's attention runs on our CPU kernels. Ask before making its engine.
    summary: print, at exit, the calls that each backend served.
    """
    given = dict(locals())
    on = options.checked(given.pop("unknown") | given)
    warn_if_late()
    options.turn_on(on)
    pass_to_children()


def pass_to_children() -> None:
    """Have every Python process that inherits this environment call `start` as it starts."""
    paths = os.environ.get("PYTHONPATH")
    others = [path for path in paths.split(os.pathsep) if path != str(STARTUP)] if paths else []
    os.environ["PYTHONPATH"] = os.pathsep.join([str(STARTUP), *others])


def start() -> None:
    """The placeholders that are installed call this by name. Our own commands do without the options that they keep."""
    kept = "" if is_our_command() else kept_options() or ""
    options.turn_on(options.decode(kept, options.encode(options.current())))
    hint_on_crash()
    before_import("pip._internal.cli", lambda: import_module(".pip.wheel", __package__).offer_to_pip())
    if kept and os.path.isfile("PKG-INFO") and not has_real_package():
        import_module(".pip.backend", __package__).stand_in(kept)


def is_our_command() -> bool:
    """Whether this process is `python -m flash_attn_compat`."""
    before_arguments = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    return "".join(before_arguments).endswith("mflash_attn_compat")
