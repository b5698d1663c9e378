"""Imports go one way: _tools -> _integrations -> the public modules -> _core <- _backends."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import flash_attn_compat

ROOT = Path(flash_attn_compat.__file__).parent
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for file in ROOT.rglob("*.py")
}
del FILES["__init__"], FILES["__main__"]  # they gather from anywhere
del FILES["integrations"]  # only the placeholders of release 0.1 import it

BELOW = {
    "_tools": {"_integrations", "public", "_backends", "_core"},
    "_integrations": {"public", "_backends", "_core"},
    "public": {"_core"},
    "_backends": {"_core"},
    "_core": set(),
}


def _targets(node, package):
    """What an import statement, or a call of `import_module` with a name that starts as a literal, refers to."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        module = resolve_name("." * node.level + (node.module or ""), package)
        return [f"{module}.{alias.name}" for alias in node.names]
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
        name = node.args[0].values[0] if isinstance(node.args[0], ast.JoinedStr) else node.args[0]
        if isinstance(name, ast.Constant) and name.value != "._kernels":  # which is compiled
            return [resolve_name(name.value, package)]
    return []


def _imports(module):
    file = FILES[module]
    package = ".".join(file.relative_to(ROOT.parent).parent.parts)
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        for target in _targets(node, package):
            top, _, name = target.partition(".")
            while name and name not in FILES:
                name = name.rpartition(".")[0]
            if top == "flash_attn_compat" and name not in ("", module):
                yield name


IMPORTS = {module: set(_imports(module)) for module in FILES}
PAIRS = [(module, target) for module, targets in IMPORTS.items() for target in targets]


def _layer(module):
    top = module.partition(".")[0]
    return top if top in BELOW else "public"


def _vendor(module):
    layer, folder, *_ = f"{module}.".split(".")
    return folder if layer == "_backends" and (ROOT / layer / folder).is_dir() and folder != "common" else None


def test_a_layer_imports_only_those_below_it():
    assert [(a, b) for a, b in PAIRS if _layer(b) not in {_layer(a), *BELOW[_layer(a)]}] == []


def test_no_module_leads_back_to_itself():
    assert len(list(TopologicalSorter(IMPORTS).static_order())) == len(FILES) > 100


def test_no_backend_knows_of_another():
    assert [(a, b) for a, b in PAIRS if _vendor(a) and _vendor(b) and _vendor(a) != _vendor(b)] == []


def test_dispatch_knows_of_no_operator():
    operators = tuple(f"_core.{file.parent.name}" for file in ROOT.glob("_core/*/request.py"))
    assert [(a, b) for a, b in PAIRS if a.startswith("_core.dispatch") and b.startswith(operators)] == []
