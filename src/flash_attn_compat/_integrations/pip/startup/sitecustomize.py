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


if __name__ == "sitecustomize":
    startup = import_module("_flash_attn_compat_start")
    sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
    if os.environ.get("FLASH_ATTN_COMPAT_INSTALL"):
        startup.start()
    _run_the_one_we_hide()
