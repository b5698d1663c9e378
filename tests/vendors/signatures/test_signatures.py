import ast
import inspect
import os
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import pytest
import torch

import flash_attn_compat

SOURCE = Path(os.environ["FLASH_ATTN_SOURCE"])
MODULES = {
    "flash_attn_interface": "flash_attn/flash_attn_interface.py",
    "fa3": "hopper/flash_attn_interface.py",
    "bert_padding": "flash_attn/bert_padding.py",
    "layers.rotary": "flash_attn/layers/rotary.py",
}
# Upstream's own plumbing, which callers have no use for.
INTERNAL = ("_fake", "maybe_contiguous", "round_multiple", "_get_block_size_n", "_apply_rotary_emb_qkv")


def upstream_functions():
    for module, path in MODULES.items():
        for node in ast.parse((SOURCE / path).read_text()).body:
            if isinstance(node, ast.FunctionDef) and not node.name.endswith(INTERNAL):
                yield pytest.param(module, node.name, node.args, id=f"{module}.{node.name}")
            elif isinstance(node, ast.ClassDef) and node.name == "RotaryEmbedding":
                for method in node.body:
                    if getattr(method, "name", "") in ("__init__", "forward"):
                        name = f"{node.name}.{method.name}"
                        yield pytest.param(module, name, method.args, id=f"{module}.{name}")


def value(default):
    return getattr(torch, default.attr) if isinstance(default, ast.Attribute) else ast.literal_eval(default)


@pytest.mark.parametrize(("module", "name", "upstream"), list(upstream_functions()))
def test_names_order_and_defaults(module, name, upstream):
    assert not (upstream.kwonlyargs or upstream.vararg or upstream.kwarg)
    function = attrgetter(name)(import_module(f"flash_attn_compat.{module}"))
    ours = inspect.getfullargspec(function)  # as ring-flash-attn reads it, without following __wrapped__
    assert ours.args == [argument.arg for argument in upstream.args]
    assert list(ours.defaults or ()) == [value(default) for default in upstream.defaults]
    assert ours.varargs is None and ours.varkw is None
    assert set(ours.kwonlydefaults or ()) == set(ours.kwonlyargs), "our additions must be optional"


def test_the_top_level_and_the_wrapped_names():
    def nodes(path, kind):
        return [node for node in ast.walk(ast.parse((SOURCE / path).read_text())) if isinstance(node, kind)]

    interface = flash_attn_compat.flash_attn_interface
    exported = {node.name for node in nodes("flash_attn/__init__.py", ast.alias)}
    assert exported == set(interface.__all__)
    assert all(getattr(flash_attn_compat, name) is getattr(interface, name) for name in exported)
    wrapped = {node.id for node in nodes(MODULES["flash_attn_interface"], ast.Name) if node.id.startswith("_wrapped")}
    assert len(wrapped) == 4
    assert all(getattr(interface, name) is getattr(interface, name.removeprefix("_wrapped")) for name in wrapped)
