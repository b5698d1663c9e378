"""Importing a project without its gigabytes of dependencies, and comparing its two ways of computing a result."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from unittest import mock

import torch
from torch.testing import assert_close

from flash_attn_compat import explain


class _Unused:
    """An importer of empty stand-ins for these packages."""

    def __init__(self, packages):
        self.packages, self.made = packages, []

    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self) if any(f"{name}.".startswith(f"{p}.") for p in self.packages) else None

    def create_module(self, spec):
        self.made.append(spec.name)
        return mock.MagicMock(name=spec.name, __path__=[], __name__=spec.name)

    def exec_module(self, module):
        pass


def load(name, unused="", parents=True):
    """Import a project's module, unedited.

    `unused` lists packages that it imports for other work, such as reading audio. Without `parents`, the `__init__`
    of the packages above it is skipped, where that would import the rest of the project.
    """
    importer = _Unused(unused.split())
    parts = name.split(".")
    for parent in () if parents else (".".join(parts[:depth]) for depth in range(1, len(parts))):
        if parent not in sys.modules:
            sys.modules[parent] = module_from_spec(find_spec(parent))
    sys.meta_path.insert(0, importer)
    try:
        return import_module(name)
    finally:
        sys.meta_path.remove(importer)
        for stand_in in importer.made:
            del sys.modules[stand_in]


def twins(build, flash, eager):
    """`build(flash)` and `build(eager)`, with the same weights, large enough that attention is far from uniform."""
    models = build(flash).eval(), build(eager).eval()
    for parameter in models[0].parameters():
        if parameter.dim() == 2:
            torch.nn.init.normal_(parameter, std=parameter.shape[1] ** -0.5)
    models[1].load_state_dict(models[0].state_dict())
    return models


def assert_same(flash, eager, tolerance=1e-4):
    """`flash()` reaches our attention, and gives what `eager()` gives."""
    assert explain(flash).backend
    assert_close(flash(), eager(), atol=tolerance, rtol=tolerance)


def padding_mask(*lengths):
    return torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
