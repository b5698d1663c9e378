"""`provide`: install a placeholder named flash-attn, so that installers find the requirement satisfied."""

import argparse
import base64
import hashlib
import shutil
import sys
import sysconfig
import uuid
from importlib.machinery import PathFinder
from pathlib import Path

from packaging.version import Version

from ..._backends.real_flash_attn import real_version
from ..._integrations.alias.names import FA2_VERSION, PACKAGE
from ..._integrations.placeholder import LOCAL_VERSION, MARKER, is_placeholder_package

_STARTUP = "_flash_attn_compat_startup"
_METADATA = """\
Metadata-Version: 2.1
Name: flash_attn
Version: {version}
Summary: A local placeholder, not the real flash-attn: flash_attn_compat serves `import flash_attn`
Classifier: Private :: Do Not Upload

`python -m flash_attn_compat provide` wrote this distribution, and `pip uninstall flash-attn` removes it.
"""
_PACKAGE = '''\
"""A placeholder for flash-attn, written by `python -m flash_attn_compat provide`."""

from flash_attn_compat._integrations.alias import become_the_alias

become_the_alias()
'''


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--version", type=release, default=FA2_VERSION, metavar="V",
        help="the release of flash-attn to stand for (default: %(default)s)",
    )  # fmt: skip


def release(text: str) -> str:
    version = Version(text)
    if version.local not in (None, LOCAL_VERSION):
        raise argparse.ArgumentTypeError(f"{text} names someone's build; give the release alone, {version.public}")
    return version.public


def main(args: argparse.Namespace) -> int:
    site = Path(sysconfig.get_path("purelib"))
    if real := _real_flash_attn():
        return _refuse(f"a real flash-attn is installed ({real}). Use `run` or `install()` beside it, or uninstall it")
    try:
        _install(_wheel(args.version), site)
    except OSError as error:
        return _refuse(f"cannot write to {site} ({error.strerror}). Use a virtual environment of your own, or `run`")
    print(
        f"Installed the placeholder flash-attn {args.version}+{LOCAL_VERSION}. In this environment, "
        "`import flash_attn` now gives flash_attn_compat. `pip uninstall flash-attn` undoes this."
    )
    return 0


def _refuse(reason: str) -> int:
    print(f"error: {reason}. Nothing was changed.", file=sys.stderr)
    return 1


def _real_flash_attn() -> str | None:
    """Its version, or its place if it was built there and has no metadata."""
    spec = PathFinder.find_spec("flash_attn")
    return real_version("flash-attn") or (spec.origin if spec and not is_placeholder_package(spec) else None)


def _wheel(version: str) -> dict[str, bytes]:
    """The files of the wheel, by path."""
    info = f"flash_attn-{version}+{LOCAL_VERSION}.dist-info"
    texts = {
        # These come first, because theirs is the one folder that may exist already and be closed to us.
        f"flash_attn/{MARKER}": version,
        "flash_attn/__init__.py": _PACKAGE,
        f"{_STARTUP}.py": (PACKAGE / "_integrations" / "startup" / f"{_STARTUP}.py").read_text(encoding="utf-8"),
        # transformers decides that there is no flash-attn without importing it, so the alias starts with Python.
        # Python runs these files in alphabetical order, and an earlier one may be what puts our package on the path.
        "zz_flash_attn_placeholder.pth": f"import {_STARTUP}; {_STARTUP}.call('alias', 'serve')\n",
        f"{info}/METADATA": _METADATA.format(version=f"{version}+{LOCAL_VERSION}"),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nGenerator: flash_attn_compat\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/INSTALLER": "flash_attn_compat\n",
        f"{info}/top_level.txt": "flash_attn\n",
    }
    files = {path: text.encode() for path, text in texts.items()}
    record = [f"{path},sha256={_digest(content)},{len(content)}\n" for path, content in files.items()]
    return files | {f"{info}/RECORD": "".join([*record, f"{info}/RECORD,,\n"]).encode()}


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()


def _install(files: dict[str, bytes], site: Path) -> None:
    """Unpacks the wheel itself, because an environment made by uv has no pip. Nothing moves until all is written."""
    earlier = set(site.glob(f"flash_attn-*+{LOCAL_VERSION}.dist-info"))
    # Not tempfile's folder. On Windows it retries for hours where it may not write, and what it holds stays private.
    staging = site / f"~flash_attn-{uuid.uuid4().hex}"
    staging.mkdir()
    try:
        for path, content in files.items():
            (staging / path).parent.mkdir(exist_ok=True)
            (staging / path).write_bytes(content)
        for path in files:
            (site / path).parent.mkdir(exist_ok=True)
            (staging / path).replace(site / path)
    finally:
        shutil.rmtree(staging)
    for folder in earlier - {(site / path).parent for path in files}:
        shutil.rmtree(folder)
