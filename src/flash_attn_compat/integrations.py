"""Not public: the placeholder that release 0.1 installs imports `integrations.alias` and `integrations.placeholder`.

It stays in its environment when this package is upgraded, until `provide` is run again.
"""

import sys

from ._integrations.installation import start as serve

sys.modules[f"{__name__}.alias"] = sys.modules[f"{__name__}.placeholder"] = sys.modules[__name__]


def become_the_alias() -> None:
    if not any(hasattr(finder, "is_flash_attn_compat_alias") for finder in sys.meta_path):
        del sys.modules["flash_attn"]
        serve()
        __import__("flash_attn")
