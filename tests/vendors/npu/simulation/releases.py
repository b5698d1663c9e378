"""Stands in for a release of torch_npu: its real schemas, read from its wheel, and none of its code."""

import re
import sys
import zipfile
from functools import cache
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import torch
import yaml

from .kernels import KERNELS
from .machine import MACHINE, SOCS

SCHEMAS = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
WHEELS = Path(sys.prefix, "wheels")  # run.sh puts the other releases here
INSTALLED = metadata.version("torch-npu")
# torch_npu registers the outputs of an `out` overload as one list.
OUTPUTS = r"Tensor\(a!\) attention_out,.*", "Tensor[] out) -> (Tensor, Tensor)"
_libraries = []


@cache
def schemas(release):
    if release == INSTALLED:
        text = metadata.distribution("torch-npu").locate_file(SCHEMAS).read_text()
    else:
        text = zipfile.Path(next(WHEELS.glob(f"torch_npu-{release}-*.whl")), SCHEMAS).read_text()
    declared = {re.sub(*OUTPUTS, entry["func"]) for entry in yaml.load(text, yaml.CSafeLoader)["custom"]}
    return [schema for schema in declared if schema.split("(")[0].removesuffix(".out") in KERNELS]


def load(release):
    if _libraries:
        _libraries.pop()._destroy()
    _libraries.append(torch.library.Library("npu", "FRAGMENT"))
    for schema in schemas(release):
        _libraries[0].define(schema)
    utils = SimpleNamespace(get_cann_version=lambda: MACHINE.cann)
    npu = SimpleNamespace(is_available=lambda: True, get_device_name=lambda: SOCS[MACHINE.chip], utils=utils)
    sys.modules["torch_npu"] = SimpleNamespace(npu=npu)
