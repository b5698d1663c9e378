"""One call and its result in a safetensors file. docs/debugging.md fixes the format: later releases must open it."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..._core.attention.op import ATTENTION
from ..._core.checks import check_dtype
from ..._core.delta_rule.op import DELTA_RULE
from ..._core.dispatch.fields import assembled, flat
from ..._core.dispatch.op import Op
from .comparison import check_indices

FORMAT = "flash_attn_compat.call"
VERSION = 1
_OPS: dict[str | None, Op[Any, Any, Any]] = {None: ATTENTION, "delta_rule": DELTA_RULE}  # by the metadata's `operator`
_NOT_SAVED = ("dialect", "fp8_q", "needs_bias_grad")  # they affect only error messages and the choice of kernel


class SavedCall(NamedTuple):
    op: Op[Any, Any, Any]
    request: Any
    result: Any
    origin: dict[str, Any]  # who made the call, and what ran it. Only for people to read
    matmul_precision: str = "highest"  # or "medium"


class UnreadableCall(ValueError):
    pass


def save(path: Path, call: SavedCall) -> None:
    tensors = {
        f"{group}.{name}": x.clone(memory_format=torch.contiguous_format)  # q, k and v may share their memory
        for group, fields in (("request", call.request), ("result", call.result))
        for name, x in flat(fields).items()
        if isinstance(x, Tensor)
    }
    options = {name: kind(flat(call.request)[name]) for name, kind in _options(call.op).items()}
    metadata = {"options": json.dumps(options), "origin": json.dumps(call.origin)}
    if call.matmul_precision != "highest":
        metadata["matmul_precision"] = call.matmul_precision
    if call.op is not ATTENTION:
        metadata["operator"] = call.op.operator_name
    save_file(tensors, path, {"format": FORMAT, "version": str(VERSION), **metadata})


def load(path: Path) -> SavedCall:
    if not path.is_file():
        raise UnreadableCall(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            _check_version(path, metadata)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - it is not a mapping
    except SafetensorError as error:
        raise UnreadableCall(f"{path} is truncated, or is not a safetensors file ({error})") from None
    except OSError as error:
        raise UnreadableCall(f"{path} cannot be read ({error})") from None
    try:
        return _assemble(metadata, tensors)
    except (TypeError, ValueError) as error:
        raise UnreadableCall(f"{path} is damaged: {error}") from None


def _check_version(path: Path, metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise UnreadableCall(f"{path} is a safetensors file, but not a call that flash_attn_compat saved")
    version = metadata.get("version", "")
    if not version.isdecimal():
        raise UnreadableCall(f"{path} is damaged: its format version is {version!r}")
    if int(version) > VERSION:
        raise UnreadableCall(
            f"{path} has format version {version}, and this release reads up to {VERSION}; upgrade flash-attn-compat"
        )


def _assemble(metadata: dict[str, str], tensors: dict[str, Tensor]) -> SavedCall:
    required = {"options", "origin", "request.q", "request.k", "request.v", "result.out"}
    if missing := required - {*metadata, *tensors}:
        raise ValueError(f"it lacks {', '.join(sorted(missing))}")
    if (op := _OPS.get(metadata.get("operator"))) is None:
        raise ValueError(f"its operator is {metadata['operator']!r}, which this release does not know")
    options, origin = (dict(json.loads(metadata[name])) for name in ("options", "origin"))
    fields = {name: tensors.pop(f"request.{name}") for name in op.tensor_names if f"request.{name}" in tensors}
    outputs = {name: tensors.pop(f"result.{name}", None) for name in op.result_type._fields}
    kinds = _options(op)
    if unknown := [*tensors, *(options.keys() - kinds)]:
        raise ValueError(f"it holds {', '.join(unknown)}, which this release does not know")
    for name, value in options.items():
        if type(value) is not kinds[name]:
            raise TypeError(f"{name} is {value!r}; it must be of type {kinds[name].__name__}")
    request = assembled(op.request_type, fields | options)
    op.check_whole(op.facts(request))
    check_indices(request)
    for (name, x), like in zip(outputs.items(), op.outputs(request, None), strict=True):
        if x is not None and like.numel():  # a backend may return more than was asked for, and that is not compared
            check_dtype(f"result.{name}", x, (like.dtype,))
            if x.shape != like.shape:
                raise ValueError(f"result.{name} has shape {tuple(x.shape)}; it must be {tuple(like.shape)}")
    if (precision := metadata.get("matmul_precision", "highest")) not in ("highest", "medium"):
        raise ValueError(f"matmul_precision is {precision!r}; it must be 'medium', or absent")
    return SavedCall(op, request, op.result_type(**outputs), origin, precision)


def _options(op: Op[Any, Any, Any]) -> dict[str, type]:
    skipped = *op.tensor_names, *op.unused, *_NOT_SAVED
    return {name: type(field.default) for name, field in op.fields.items() if name not in skipped}
