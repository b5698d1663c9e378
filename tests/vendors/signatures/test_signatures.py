"""Upstream's files are parsed, and never imported."""

import ast
import inspect
import os
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import pytest
import torch

import flash_attn_compat

SOURCE, FLASH_4 = Path(os.environ["FLASH_ATTN_SOURCE"]), Path(os.environ["FLASH_ATTN_4_SOURCE"])
SAME_PATH = """
    flash_attn_interface flash_attn_triton bert_padding layers.rotary layers.patch_embed losses.cross_entropy
    modules.block modules.embedding modules.mha modules.mlp ops.activations ops.fused_dense ops.layer_norm ops.rms_norm
    ops.triton.cross_entropy ops.triton.layer_norm ops.triton.mlp ops.triton.rotary
    utils.benchmark utils.distributed utils.generation utils.pretrained
"""
MODULES = {name: SOURCE / f"flash_attn/{name.replace('.', '/')}.py" for name in SAME_PATH.split()} | {
    "fa3": SOURCE / "hopper/flash_attn_interface.py",
    "cute.interface": FLASH_4 / "flash_attn/cute/interface.py",
}
# Upstream's own plumbing, which callers have no use for.
INTERNAL = ("_fake", "_kernel", "maybe_align", "maybe_contiguous_lastdim", "triton_autotune_configs", "init_to_zero")
# Libraries call the private functions of these too.
PRIVATE = {"flash_attn_interface", "fa3"}
# These hand their options on as they are.
FORWARDING = ("benchmark_fwd_bwd", "benchmark_all")


def wanted(module, name):
    if module == "cute.interface":
        return name.startswith("flash_attn_")
    if module == "ops.triton.layer_norm" and name == "maybe_contiguous":
        return False
    return (module in PRIVATE or not name.startswith("_")) and not name.endswith(INTERNAL + FORWARDING)


def upstream_functions():
    for module, path in MODULES.items():
        for node in ast.parse(path.read_text()).body:
            if not isinstance(node, (ast.FunctionDef, ast.ClassDef)) or not wanted(module, node.name):
                continue
            if isinstance(node, ast.FunctionDef):
                yield module, node.name, node.args
            elif "torch.autograd.Function" in map(ast.unparse, node.bases):
                yield module, f"{node.name}.apply", None
            else:
                yield module, node.name, None
                methods = (method for method in node.body if isinstance(method, ast.FunctionDef))
                yield from ((module, f"{node.name}.{method.name}", method.args) for method in methods)


def value(default):
    if isinstance(default, ast.Attribute):
        return getattr({"torch": torch, "nn": torch.nn, "F": torch.nn.functional}[default.value.id], default.attr)
    return ast.literal_eval(default)


@pytest.mark.parametrize(
    ("module", "name", "upstream"), [pytest.param(*row, id=".".join(row[:2])) for row in upstream_functions()]
)
def test_names_order_and_defaults(module, name, upstream):
    module = import_module(f"flash_attn_compat.{module}")
    if getattr(owner := getattr(module, name.split(".")[0]), "is_unsupported", False):
        with pytest.raises(NotImplementedError, match=owner.__name__):
            owner()
        return
    function = attrgetter(name)(module)
    assert callable(function)
    if upstream is not None:
        ours = inspect.getfullargspec(function)  # as ring-flash-attn reads it, without following __wrapped__
        assert ours.args == [argument.arg for argument in upstream.args]
        assert list(ours.defaults or ()) == [value(default) for default in upstream.defaults]
        assert (ours.varargs, ours.varkw) == tuple(x and x.arg for x in (upstream.vararg, upstream.kwarg))
        keywords = {x.arg: value(default) for x, default in zip(upstream.kwonlyargs, upstream.kw_defaults, strict=True)}
        assert keywords.items() <= (ours.kwonlydefaults or {}).items()
        assert set(ours.kwonlydefaults or ()) == set(ours.kwonlyargs), "our additions must be optional"


def test_the_top_level_and_the_wrapped_names():
    def nodes(path, kind):
        return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kind)]

    interface = flash_attn_compat.flash_attn_interface
    exported = {node.name for node in nodes(SOURCE / "flash_attn/__init__.py", ast.alias)}
    assert exported == set(interface.__all__)
    assert all(getattr(flash_attn_compat, name) is getattr(interface, name) for name in exported)
    wrapped = {node.id for node in nodes(MODULES["flash_attn_interface"], ast.Name) if node.id.startswith("_wrapped")}
    assert len(wrapped) == 4
    assert all(getattr(interface, name) is getattr(interface, name.removeprefix("_wrapped")) for name in wrapped)
