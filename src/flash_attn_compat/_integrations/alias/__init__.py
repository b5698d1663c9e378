"""Serving `import flash_attn` from this package."""

import sys

from ..after_import import after_import
from ..hub_kernels import serve_hub_kernels
from ..transformers.availability import serve_transformers
from .diffusers import correct_diffusers_masks
from .fallbacks import FallbackFinder
from .finder import Finder
from .ring import correct_ring_attention
from .spared import spare_libraries


def serve(*, fa3: bool = False, legacy_unpad: bool = False) -> Finder:
    """Put the alias in place, or turn on one of its options."""
    finder = next((finder for finder in sys.meta_path if isinstance(finder, Finder)), None) or _start()
    if fa3 and not finder.fa3:
        finder.serve_fa3()
        serve_transformers(3)
    if legacy_unpad and not finder.legacy_unpad:
        finder.legacy_unpad = True
        if padding := sys.modules.get("flash_attn.bert_padding"):
            finder.exec_module(padding)
    return finder


def _start() -> Finder:
    sys.meta_path.insert(0, finder := Finder())
    sys.meta_path.append(FallbackFinder(finder))
    serve_transformers(2, 4)
    after_import("kernels", serve_hub_kernels)
    spare_libraries(finder)
    correct_ring_attention()
    correct_diffusers_masks()
    return finder
