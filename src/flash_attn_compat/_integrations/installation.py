"""`install()`, and how its options reach child processes."""

import os
from pathlib import Path

from .alias import serve
from .cuda_redirect import choose, redirect
from .hints import hint_on_crash

ENVIRONMENT_VARIABLE = "FLASH_ATTN_COMPAT_INSTALL"


def install(*, fa3: bool = False, legacy_unpad: bool = False, redirect_cuda: bool | str = False) -> None:
    """Make `import flash_attn` give this package, in this process and in the Python processes that it starts.

    Call it before importing the code that uses flash-attn. `fa3` serves FlashAttention-3's `flash_attn_interface`
    and `flash_attn_3` too. `legacy_unpad` makes `flash_attn.bert_padding.unpad_input` return four values, as it did
    before 2.7. On a machine without CUDA, `redirect_cuda` sends what the program puts on `cuda` to the best device
    there is, or to the one that it names, such as "cpu". Calling it again changes nothing, except to turn on one of
    these options.
    """
    _install(fa3=fa3, legacy_unpad=legacy_unpad, device=choose(redirect_cuda))


def _install(*, fa3: bool, legacy_unpad: bool, device: str | None) -> None:
    served = serve(fa3=fa3, legacy_unpad=legacy_unpad)
    if device:
        redirect(device, hopper=served.fa3)
    pass_to_children(fa3=served.fa3, legacy_unpad=served.legacy_unpad, device=device)


def pass_to_children(*, fa3: bool, legacy_unpad: bool, device: str | None) -> None:
    """Have every Python process that inherits this environment install the alias as it starts."""
    options = ["fa2", *["fa3"] * fa3, *["legacy_unpad"] * legacy_unpad, *[f"redirect_cuda={device}"] * bool(device)]
    os.environ[ENVIRONMENT_VARIABLE] = ",".join(options)
    startup, paths = str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")
    others = [path for path in paths.split(os.pathsep) if path != startup] if paths else []
    os.environ["PYTHONPATH"] = os.pathsep.join([startup, *others])


def install_from_parent() -> None:
    options = dict(option.partition("=")[::2] for option in os.environ.get(ENVIRONMENT_VARIABLE, "").split(","))
    if "fa2" in options:
        _install(fa3="fa3" in options, legacy_unpad="legacy_unpad" in options, device=options.get("redirect_cuda"))
        hint_on_crash(options)
