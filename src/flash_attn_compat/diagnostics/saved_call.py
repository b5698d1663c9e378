"""One call and its result in a safetensors file. docs/debugging.md fixes the format: later releases must open it."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..core.attention.checks import check
from ..core.attention.request import TENSOR_FIELDS, Request, Result
from ..core.attention.sequences import sequences
from ..core.checks import check_dtype

FORMAT = "flash_attn_compat.call"
VERSION = 1
_OPTIONS = {name: kind for name, kind in Request.__annotations__.items() if name not in TENSOR_FIELDS}


class SavedCall(NamedTuple):
    request: Request
    result: Result
    origin: dict[str, Any]  # who made the call, and what ran it. Only for people to read


class UnreadableCall(ValueError):
    pass


def save(path: Path, call: SavedCall) -> None:
    tensors = {
        f"{group}.{name}": x.clone(memory_format=torch.contiguous_format)  # q, k and v may share their memory
        for group, fields in (("request", call.request), ("result", call.result))
        for name, x in fields._asdict().items()
        if isinstance(x, Tensor)
    }
    options = {name: kind(getattr(call.request, name)) for name, kind in _OPTIONS.items()}
    metadata = {"options": json.dumps(options), "origin": json.dumps(call.origin)}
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
    options, origin = (dict(json.loads(metadata[name])) for name in ("options", "origin"))
    fields: Any = {name: tensors.pop(f"request.{name}", None) for name in TENSOR_FIELDS}
    outputs: Any = [tensors.pop(f"result.{name}", None) for name in Result._fields]
    if unknown := [*tensors, *(options.keys() - _OPTIONS)]:
        raise ValueError(f"it holds {', '.join(unknown)}, which this release does not know")
    for name, value in options.items():
        if type(value) is not _OPTIONS[name]:
            raise TypeError(f"{name} is {value!r}; it must be of type {_OPTIONS[name].__name__}")
    request, result = Request(**fields, **options), Result(*outputs)
    check(request)
    sequences(request)
    parts = ("out", request.out_shape, request.q.dtype), ("lse", request.lse_shape, request.compute_dtype)
    for (name, shape, dtype), x in zip(parts, result, strict=False):
        if x is not None:
            check_dtype(f"result.{name}", x, (dtype,))
            if x.shape != shape:
                raise ValueError(f"result.{name} has shape {tuple(x.shape)}; it must be {shape}")
    return SavedCall(request, result, origin)
