"""bert_padding and the rotary modules against flash-attn's source release, which run.sh fetches."""

import ast
import inspect
import os
from importlib import import_module
from pathlib import Path

import pytest

SOURCE = Path(os.environ["FLASH_ATTN_SOURCE"]) / "flash_attn"
FROM_EARLIER_RELEASES = {"__init__": [("pos_idx_in_fp32", True)]}  # of RotaryEmbedding


def upstream_parameters(function):
    names = [argument.arg for argument in function.args.args if argument.arg != "ctx"]
    defaults = [ast.literal_eval(default) for default in function.args.defaults]
    return list(zip(names, [inspect.Parameter.empty] * (len(names) - len(defaults)) + defaults, strict=True))


@pytest.mark.parametrize(("name", "count"), [("bert_padding", 9), ("layers.rotary", 12), ("ops.triton.rotary", 1)])
def test_names_and_signatures(name, count):
    ours, compared = import_module(f"flash_attn_compat.{name}"), {}
    classes = {}
    for node in ast.parse((SOURCE / f"{name.replace('.', '/')}.py").read_text()).body:
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_") and not node.decorator_list:
            compared[node.name] = getattr(ours, node.name), node
        elif isinstance(node, ast.ClassDef):
            methods = classes[node.name] = {item.name: item for item in node.body if isinstance(item, ast.FunctionDef)}
            if "backward" in methods:
                compared[node.name] = getattr(ours, node.name).apply, methods["forward"]
            else:
                compared |= {key: (getattr(getattr(ours, node.name), key), item) for key, item in methods.items()}
        elif isinstance(node, ast.Assign):
            function = getattr(ours, node.targets[0].id)
            if isinstance(node.value, ast.Attribute):  # name = SomeFunction.apply
                compared[node.targets[0].id] = function, classes[node.value.value.id]["forward"]
    assert len(compared) == count
    for key, (function, node) in compared.items():
        parameters = [(p.name, p.default) for p in inspect.signature(function).parameters.values()]
        assert parameters == upstream_parameters(node) + FROM_EARLIER_RELEASES.get(key, []), key
