"""flash-attn's releases, and the one that a project asks for."""

import re
from contextlib import suppress
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from .placeholder import check_known

ON_PYPI = """
    0.2.0 0.2.1 0.2.2 0.2.3 0.2.4 0.2.5 0.2.6.post1 0.2.7 0.2.8
    1.0.0 1.0.1 1.0.2 1.0.3.post0 1.0.4 1.0.5 1.0.6 1.0.7 1.0.8 1.0.9
    2.0.0.post1 2.0.1 2.0.2 2.0.3 2.0.4 2.0.5 2.0.6 2.0.6.post2 2.0.7 2.0.8 2.0.9 2.1.0 2.1.1 2.1.2.post3
    2.2.0 2.2.1 2.2.2 2.2.3.post2 2.2.4 2.2.4.post1 2.2.5 2.3.0 2.3.1.post1 2.3.2 2.3.3 2.3.4 2.3.5 2.3.6
    2.4.0.post1 2.4.1 2.4.2 2.4.3.post1 2.5.0 2.5.1.post1 2.5.2 2.5.3 2.5.4 2.5.5 2.5.6 2.5.7 2.5.8 2.5.9.post1
    2.6.0.post1 2.6.1 2.6.2 2.6.3 2.7.0.post2 2.7.1.post4 2.7.2.post1 2.7.3 2.7.4.post1
    2.8.0.post2 2.8.1 2.8.2 2.8.3 2.8.3.post1 2.8.3.post2
""".split()  # noqa: SIM905
LOCKS = "uv.lock", "poetry.lock"
_LOCKED = r'(?m)^name = "flash-attn"\nversion = "(.+)"'
_REQUIRED = r"""(?im)^(?:[^#\n]*["'])? *flash[-_]attn(?![\w.-])([^"'#;\\\n]*)"""


def checked(text: str) -> str:
    """A version that the alias can behave as, in its normal form."""
    try:
        version = Version(text.strip().removeprefix("=="))
    except InvalidVersion:
        raise ValueError(f"{text!r} is not a version; give one such as 2.7.4.post1") from None
    check_known(str(version))
    return str(version)


def wanted_in(folder: Path) -> tuple[str, Path] | None:
    """The version that the project's installer will ask for, and the file that says so."""
    for file in (folder / name for name in LOCKS):
        if found := re.search(_LOCKED, _text(file)):
            return found[1], file
    for file in folder / "pyproject.toml", *sorted(folder.glob("requirements*.txt"), key=lambda file: file.stem):
        if specifiers := _specifiers(_text(file)):
            wanted = SpecifierSet(",".join(specifiers))
            pins = [one.version for one in wanted if one.operator in ("==", "===") and "*" not in one.version]
            if matching := list(wanted.filter(ON_PYPI + pins)):
                return matching[-1], file
    return None


def _text(file: Path) -> str:
    try:
        content = file.read_bytes()
    except OSError:
        return ""
    # PowerShell writes the output of `pip freeze` in UTF-16.
    return "\n".join(content.decode("utf-16" if content[:2] == b"\xff\xfe" else "utf-8-sig", "replace").splitlines())


def _specifiers(text: str) -> list[str]:
    found = []
    for rest in re.findall(_REQUIRED, text):
        with suppress(InvalidSpecifier):  # a URL, or a key in a table
            found.append(str(SpecifierSet(rest.partition(" --")[0].strip(" ()"))))
    return found
