"""`provide`: install a placeholder named flash-attn, so that installers find the requirement satisfied."""

import argparse
import sys
import sysconfig
from pathlib import Path

from ..._core.real_flash_attn import import_real, real_version
from ..._integrations.alias.names import FA2_VERSION
from ..._integrations.options import Options, encode, flags
from ..._integrations.pip import releases
from ..._integrations.pip.placeholder import has_real_package
from ..._integrations.pip.wheel import Files, installed, replace_installed, wheel
from .install_options import add_options, chosen_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--version", type=_release, metavar="V",
        help=f"the release of flash-attn to stand for (default: what this folder's project asks for, or {FA2_VERSION})",
    )  # fmt: skip
    parser.add_argument("--undo", action="store_true", help="remove the placeholder and its options")
    add_options(parser)


def _release(text: str) -> str:
    try:
        return releases.checked(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def main(args: argparse.Namespace) -> int:
    try:
        options = chosen_options(args)
        if args.undo and (options or args.version):
            raise ValueError("--undo takes no other option")
        print(_undo() if args.undo else provide(args.version, options))
    except ValueError as error:
        print(f"error: {error}. Nothing was changed.", file=sys.stderr)
        return 1
    return 0


def provide(version: str | None, options: Options) -> str:
    """Says what it did. A ValueError is a refusal."""
    real = real_version("flash-attn")
    if real or has_real_package():
        _check_real(real, version)
        version, done = None, "The installed flash-attn cannot be imported, and stays as it is."
    else:
        wanted, file = (not version and releases.wanted_in(Path())) or (version or _unnamed_version(), None)
        version = releases.checked(wanted)
        done = f"Installed the placeholder flash-attn {version}{f', which {file} asks for' if file else ''}."
    _write(wheel(version, encode(options)))
    return (
        f"{done} In this environment, `import flash_attn` now gives flash_attn_compat"
        f"{f', with {flags(options)}' if options else ''}. `python -m flash_attn_compat provide --undo` undoes this."
    )


def _unnamed_version() -> str:
    """A project that is still to be locked may need flash-attn indirectly, and would then get the newest."""
    is_unlocked = Path("pyproject.toml").is_file() and not any(map(Path.is_file, map(Path, releases.LOCKS)))
    return releases.ON_PYPI[-1] if is_unlocked else FA2_VERSION


def _check_real(real: str | None, version: str | None) -> None:
    """We stand only in front of a flash-attn that cannot be imported, and behave as its release."""
    try:
        import_real("flash_attn")
    except Exception:  # a build for another torch or CUDA raises all kinds
        claimed = releases.checked(real or FA2_VERSION)
        if has_real_package() and version in (None, claimed, claimed.partition("+")[0]):
            return
    raise ValueError(
        f"a real flash-attn is installed ({real or 'built in place'}). Use `run` or `install()` beside it, or "
        "uninstall it"
    )


def _undo() -> str:
    if not installed(Path(sysconfig.get_path("purelib"))):
        return "This environment has no placeholder."
    _write({})
    return "Removed the placeholder and its options."


def _write(files: Files) -> None:
    site = Path(sysconfig.get_path("purelib"))
    try:
        replace_installed(files, site)
    except OSError as error:
        advice = "Use a virtual environment of your own, or `run`"
        raise ValueError(f"cannot write to {site} ({error.strerror}). {advice}") from None
