"""The build backend that uv and poetry get in place of flash-attn's own. It never runs the release's `setup.py`.

A build environment has neither this package nor its dependencies, so only the standard library may be imported.
"""

import re
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from .placeholder import check_known
from .wheel import pack


class Backend:
    """The hooks of PEP 517, for the source release in the current folder."""

    def __init__(self, release: metadata.Distribution, options: str) -> None:
        self.release, self.options = release, options
        self.__legacy__ = self  # setuptools' name for the backend of a project without pyproject.toml

    def prepare_metadata_for_build_wheel(self, metadata_directory: str, config_settings: object = None) -> str:
        """The real release's, because installers keep it in their caches and lock files."""
        (folder := Path(metadata_directory, f"flash_attn-{self.release.version}.dist-info")).mkdir()
        requirements = self.release.requires or metadata.Distribution.at("flash_attn.egg-info").requires or []
        fields = {name: self.release.metadata.get_all(name, []) for name in ("Name", "Version", "Requires-Python")}
        fields = {"Metadata-Version": ["2.1"], **fields, "Requires-Dist": requirements}
        lines = [f"{name}: {value}\n" for name, values in fields.items() for value in values]
        (folder / "METADATA").write_text("".join(lines), encoding="utf-8")
        return folder.name

    def build_wheel(
        self, wheel_directory: str, config_settings: object = None, metadata_directory: object = None
    ) -> str:
        """A placeholder, but only where no later installation can take it for the real flash-attn."""
        version = self.release.version
        check_known(version)
        if _detach_from_uv_cache():
            return pack(version, self.options, wheel_directory).name
        if any(Path(wheel_directory).glob("flash?attn-*.tar.gz")):
            # This is poetry's cache. It installs a wheel from elsewhere, and does not keep it.
            return str(pack(version, self.options, tempfile.mkdtemp(prefix="flash_attn_compat-")))
        raise SystemExit(
            "flash_attn_compat: flash-attn is not built under `run` or after `provide`. To satisfy this installer, run "
            f"`python -m flash_attn_compat provide --version {version}` and try again. To build it, use neither."
        )


def stand_in(options: str) -> None:
    """If this process was started in a source release of flash-attn, it gets `Backend` as that release's backend."""
    if re.search(rb"(?m)^Name: flash[-_]attn\s*$", Path("PKG-INFO").read_bytes()):
        release = metadata.Distribution.at(Path.cwd())
        named = re.search(r"""build-backend *= *["']([\w.]+)""", release.read_text("pyproject.toml") or "")
        name = named[1] if named else "setuptools.build_meta"
        sys.modules[name] = Backend(release, options)  # type: ignore[assignment]


def _detach_from_uv_cache() -> bool:
    """uv keeps a wheel beside its sources, and finds both through one file. Without that, it fetches them anew."""
    sources = Path.cwd()
    if not any(part.startswith("sdists-v") for part in sources.parts) or any(sources.parent.glob("**/*.whl")):
        return False  # a real build, for another Python, must not be lost
    pointers = list(sources.parent.parent.glob("revision.*"))
    for pointer in pointers:
        pointer.unlink()
    return bool(pointers)
