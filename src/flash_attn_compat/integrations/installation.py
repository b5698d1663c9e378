"""`install()`, and how its options reach child processes."""

import os
from pathlib import Path

from .alias import serve
from .hints import hint_on_crash

ENVIRONMENT_VARIABLE = "FLASH_ATTN_COMPAT_INSTALL"


def install(*, fa3: bool = False, legacy_unpad: bool = False) -> None:
    """Make `import flash_attn` give this package, in this process and in the Python processes that it starts.

    Call it before importing the code that uses flash-attn. `fa3` serves FlashAttention-3's `flash_attn_interface`
    and `flash_attn_3` too. `legacy_unpad` makes `flash_attn.bert_padding.unpad_input` return four values, as it did
    before 2.7. Calling it again changes nothing, except to turn on one of these options.
    """
    served = serve(fa3=fa3, legacy_unpad=legacy_unpad)
    pass_to_children(fa3=served.fa3, legacy_unpad=served.legacy_unpad)


def pass_to_children(*, fa3: bool, legacy_unpad: bool) -> None:
    """Have every Python process that inherits this environment install the alias as it starts."""
    os.environ[ENVIRONMENT_VARIABLE] = ",".join(["fa2", *["fa3"] * fa3, *["legacy_unpad"] * legacy_unpad])
    startup, paths = str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")
    others = [path for path in paths.split(os.pathsep) if path != startup] if paths else []
    os.environ["PYTHONPATH"] = os.pathsep.join([startup, *others])


def install_from_parent() -> None:
    options = os.environ.get(ENVIRONMENT_VARIABLE, "").split(",")
    if "fa2" in options:
        install(fa3="fa3" in options, legacy_unpad="legacy_unpad" in options)
        hint_on_crash(options)
