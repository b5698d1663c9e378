"""Python imports this as it starts, in the children of a process that called `flash_attn_compat.install()`."""

import os
import sys
from importlib import import_module, util


def _install() -> None:
    package = util.find_spec("flash_attn_compat")
    if package is None or package.origin is None:  # another environment's Python
        return
    # By its path, because importing the package above it would make every child wait for torch.
    path = os.path.join(os.path.dirname(package.origin), "integrations", "__init__.py")
    spec = util.spec_from_file_location("flash_attn_compat.integrations", path)
    assert spec is not None
    sys.modules[spec.name] = util.module_from_spec(spec)
    import_module(".installation", spec.name).install_from_parent()


def _run_the_one_we_hide() -> None:
    ours = sys.modules.pop(__name__)
    if util.find_spec(__name__) is None:
        sys.modules[__name__] = ours
    else:
        import_module(__name__)


if __name__ == "sitecustomize":
    sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
    _install()
    _run_the_one_we_hide()
