"""Imports point one way: from the signatures and the backends to the core, and from its operators to dispatch."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import flash_attn_compat

PACKAGE = Path(flash_attn_compat.__file__).parent
VENDORS = [folder.parent.name for folder in PACKAGE.glob("backends/*/attention.py")] + ["fla"]
MAY_IMPORT = {
    "core.dispatch": ["core.dispatch", "core.checks"],
    "core": ["core"],
    **{f"backends.{vendor}": ["core", "backends"] for vendor in VENDORS},
}


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_those_below_it(layer):
    rivals = tuple(f"backends.{vendor}." for vendor in VENDORS if f"backends.{vendor}" != layer)
    for file in PACKAGE.joinpath(*layer.split(".")).rglob("*.py"):
        package = ".".join(file.relative_to(PACKAGE.parent).parent.parts)
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                module = resolve_name("." * node.level + (node.module or ""), package)
                for name in (f"{module}.{alias.name}.".partition(".")[2] for alias in node.names):
                    assert name.startswith(tuple(MAY_IMPORT[layer])) and not name.startswith(rivals), (file, name)
