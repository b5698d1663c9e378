"""The distribution that `provide` installs, and that installers are given in place of flash-attn's sources."""

import atexit
import base64
import csv
import hashlib
import shutil
import sys
import tempfile
import uuid
import zipfile
from contextlib import suppress
from pathlib import Path

from .placeholder import KEPT, MARKER, START, STARTUP, has_real_package, kept_options

Files = dict[str, bytes]  # by path

_METADATA = """\
Metadata-Version: 2.1
Name: {name}
Version: {version}
Summary: A local placeholder, not the real flash-attn: flash_attn_compat serves `import flash_attn`
Classifier: Private :: Do Not Upload

`python -m flash_attn_compat provide` wrote this distribution, and `provide --undo` removes it.
"""
_PACKAGE = f'''\
"""A placeholder for flash-attn. It is imported only by a Python that was running already when it was installed."""

import sys

from {START} import start

if not any(hasattr(finder, "is_flash_attn_compat_alias") for finder in sys.meta_path):
    del sys.modules[__name__]
    if not start():
        raise ImportError(
            "flash_attn is a placeholder for flash_attn_compat, which is missing. Install that in this environment, "
            "and give `uv sync` the option --inexact, or it removes it."
        )
    __import__(__name__)
'''


def wheel(version: str | None, options: str) -> Files:
    """In the order of unpacking. Without a version it holds only the options, and can lie beside a real flash-attn."""
    name, number = ("flash_attn", version) if version else ("flash_attn_compat_options", "1")
    info = f"{name}-{number}.dist-info"
    # These come first, because theirs is the one folder that may exist already and be closed to us.
    package = {f"flash_attn/{MARKER}": version, "flash_attn/__init__.py": _PACKAGE} if version else {}
    texts = {
        **package,
        KEPT: options,
        f"{START}.py": (STARTUP / f"{START}.py").read_text(encoding="utf-8"),
        # Python runs these files in alphabetical order, and an earlier one may be what puts our package on the path.
        "zz_flash_attn_placeholder.pth": f"import {START}; {START}.start_when_needed()\n",
        f"{info}/METADATA": _METADATA.format(name=name, version=number),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nGenerator: flash_attn_compat\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/top_level.txt": "flash_attn\n" * bool(version),
    }
    files = {path: text.encode() for path, text in texts.items()}
    record = [f"{path},{_digest(content)},{len(content)}\n" for path, content in files.items()]
    return files | {f"{info}/RECORD": "".join([*record, f"{info}/RECORD,,\n"]).encode()}


def _digest(content: bytes) -> str:
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()


def installed(site: Path) -> list[Path]:
    """The metadata folders of what `provide`, or pip on our behalf, has installed."""
    wheels = site.glob("flash_attn*.dist-info/WHEEL")
    return [file.parent for file in wheels if b"Generator: flash_attn_compat" in file.read_bytes()]


def replace_installed(files: Files, site: Path) -> None:
    """Unpacks the wheel itself, because an environment made by uv has no pip. Python starts after every step."""
    earlier = {folder: (folder / "RECORD").read_text(encoding="utf-8") for folder in installed(site)}
    # Not tempfile's folder. On Windows it retries for hours where it may not write, and what it holds stays private.
    staging = site / f"~flash_attn-{uuid.uuid4().hex}"
    staging.mkdir()
    try:
        for path, content in files.items():
            (staging / path).parent.mkdir(exist_ok=True)
            (staging / path).write_bytes(content)
        for path in files:
            folder = Path(path).parent
            if not (site / folder).exists():  # whole, because half a package or half its metadata misleads
                (staging / folder).replace(site / folder)
            elif (staging / path).exists():
                (staging / path).replace(site / path)
        for folder, record in earlier.items():
            _remove([row for row in csv.reader(record.splitlines()) if row[0] not in files], site)
            if f"{folder.name}/RECORD" not in files:
                folder.replace(staging / folder.name)
    finally:
        shutil.rmtree(staging)


def _remove(record: list[list[str]], site: Path) -> None:
    """A file that has changed belongs to a real flash-attn now. The `.pth` file goes before what it imports."""
    for path, digest, _ in sorted(record, key=lambda row: (not row[0].endswith(".pth"), row[0].endswith(MARKER))):
        file = site / path
        if ".dist-info" not in path and file.is_file() and _digest(file.read_bytes()) == digest:
            file.unlink()
            for compiled in file.parent.glob(f"__pycache__/{file.stem}.*.pyc"):
                compiled.unlink()
    for folder in "flash_attn/__pycache__", "flash_attn":  # an empty folder can be imported
        with suppress(OSError):
            (site / folder).rmdir()


def pack(version: str, options: str, folder: str) -> Path:
    with zipfile.ZipFile(file := Path(folder, f"flash_attn-{version}-py3-none-any.whl"), "w") as archive:
        for path, content in wheel(version, options).items():
            archive.writestr(path, content)
    return file


def offer_to_pip() -> None:
    """In pip's process: whichever release `pip install` wants, it finds a placeholder for it, and builds nothing."""
    from .releases import ON_PYPI

    command = next((word for word in sys.argv[1:] if not word.startswith("-")), None)
    for_another_python = any(word.partition("=")[0] == "--python" for word in sys.argv)
    if command != "install" or for_another_python or "--" in sys.argv or has_real_package():
        return
    folder, options = tempfile.mkdtemp(prefix="flash_attn_compat-placeholders-"), kept_options() or "fa2"
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for version in ON_PYPI:
        pack(version, options, folder)
    sys.argv += ["--find-links", folder, "--only-binary", "flash-attn"]
