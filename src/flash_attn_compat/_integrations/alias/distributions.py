"""What `importlib.metadata` is told about flash-attn."""

import sys
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from ..pip.placeholder import kept_options, placeholder_version
from .names import FA2_VERSION, FA3_VERSION, PACKAGE


class Distribution(metadata.Distribution):
    def __init__(self, name: str, version: str, *modules: str) -> None:
        self.texts = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            "Summary: An alias of flash_attn_compat\n",
            "WHEEL": "Generator: flash_attn_compat\n",
            "top_level.txt": "\n".join(modules),
        }

    def read_text(self, filename: str) -> str | None:
        return self.texts.get(filename)

    def locate_file(self, path: Any) -> Any:
        return PACKAGE.parent / path


def announced(context: metadata.DistributionFinder.Context | None, fa3: bool) -> Iterator[metadata.Distribution]:
    context = context or metadata.DistributionFinder.Context()
    if context.path is not sys.path:  # an installer asks folder by folder, and is told the truth
        return
    wanted = context.name and context.name.lower().replace("-", "_").replace(".", "_")
    if wanted in (None, "flash_attn") and placeholder_version() is None and kept_options() is None:
        yield Distribution("flash_attn", FA2_VERSION, "flash_attn")
    if wanted in (None, "flash_attn_3") and fa3:
        yield Distribution("flash_attn_3", FA3_VERSION, "flash_attn_3", "flash_attn_interface")
