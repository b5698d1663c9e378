"""Python imports this as it starts, in the children of a process that called `flash_attn_compat.install()`."""

import os
import sys
from importlib import import_module, util


def _run_the_one_we_hide() -> None:
    ours = sys.modules.pop(__name__)
    if util.find_spec(__name__) is None:
        sys.modules[__name__] = ours
    else:
        import_module(__name__)


def _stand_in_for_a_build(options: str) -> None:
    """A build environment lacks our package, so the folder above is imported as a package of its own."""
    package = sys.modules["_flash_attn_compat_pip"] = type(sys)("_flash_attn_compat_pip")
    package.__path__ = [os.path.dirname(os.path.dirname(__file__))]
    import_module(".backend", package.__name__).stand_in(options)


if __name__ == "sitecustomize":
    startup = import_module("_flash_attn_compat_start")
    sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
    if os.environ.get("FLASH_ATTN_COMPAT_INSTALL"):
        startup.start()
    kept = os.environ.get("_FLASH_ATTN_COMPAT_PLACEHOLDER")
    if kept and os.path.isfile("PKG-INFO") and sys.version_info >= (3, 10):
        _stand_in_for_a_build(kept)
    _run_the_one_we_hide()
