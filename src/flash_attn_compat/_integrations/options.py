"""The options that `install()`, `run` and `provide` share. A new one is a row here and a keyword of `install()`."""

import os
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from . import alias, cuda_redirect, pytorch, siblings, summary
from .after_import import after_import, before_import

ENVIRONMENT_VARIABLE = "FLASH_ATTN_COMPAT_INSTALL"  # holds the options that are on, which children then inherit

_ANNOUNCEMENT = "this machine has no CUDA, so what is put on cuda goes to"

Options = dict[str, Any]  # those that are on, by keyword. A value is True, a string, or a list of strings


class Option(NamedTuple):
    flag: str
    help: str
    turn_on: Callable[[Any], object]  # gets the value. It may be called twice, and while Python starts
    choices: tuple[str, ...] = ()  # if there are any, the value is a list of them


def _redirect_cuda(wanted: bool | str) -> None:
    """Only torch knows the devices, so the choice waits for it."""

    def choose(torch: ModuleType) -> None:
        on = current()
        try:
            device = cuda_redirect.choose(wanted)
        except ValueError as error:  # it was kept on another machine, and raising would break every import of torch
            print(f"flash_attn_compat: {error}.", file=sys.stderr)
            return
        if device and "announced" not in on:
            print(f"flash_attn_compat: {_ANNOUNCEMENT} {device}.", file=sys.stderr)
        if device:
            remember({"redirect_cuda": device, "announced": True})
            cuda_redirect.redirect(device, hopper="fa3" in on)

    after_import("torch", choose)
    before_import("triton", lambda: import_module("torch"))  # Triton asks as it loads whether it is to interpret


OPTIONS = {
    "fa3": Option("--fa3", "serve FlashAttention-3's flash_attn_interface too", lambda _: alias.serve(fa3=True)),
    "legacy_unpad": Option(
        "--legacy-unpad", "unpad_input returns four values, as before 2.7", lambda _: alias.serve(legacy_unpad=True)
    ),
    "packages": Option("--with", "serve this package's attention too", siblings.serve, tuple(siblings.PACKAGES)),
    "sdpa": Option("--sdpa", "run PyTorch's own attention on our CPU kernels", lambda _: pytorch.serve()),
    "redirect_cuda": Option(
        "--redirect-cuda", "where there is no CUDA, use DEVICE, or else the best device that there is", _redirect_cuda
    ),
    "vllm": Option(
        "--vllm", "vLLM's attention runs on our CPU kernels", lambda _: os.environ.update(FLASH_ATTN_COMPAT_VLLM="1")
    ),
    "summary": Option("--summary", "print, at exit, the calls that each backend served", lambda _: summary.start()),
}


def checked(given: dict[str, Any]) -> Options:
    """Those of `given` that are on. A bad one raises, before anything has changed."""
    on = {}
    for name, value in given.items():
        if name not in OPTIONS:
            raise TypeError(f"there is no option {name!r}; the options are {', '.join(OPTIONS)}")
        if choices := OPTIONS[name].choices:
            value = _names(name, value, choices)
        elif name == "redirect_cuda":
            value = value.strip().lower() if isinstance(value, str) else value
            if "torch" in sys.modules or value not in (True, False, "cpu"):  # these hold on every machine
                cuda_redirect.choose(value)
        elif value in (True, False, None):
            value = bool(value)
        else:
            raise TypeError(f"{name} must be True or False; got {value!r}")
        if value:
            on[name] = value
    return on


def _names(name: str, value: Any, choices: tuple[str, ...]) -> list[str]:
    words = ",".join(map(str, value) if isinstance(value, list | tuple | set) else [str(value or "")]).split(",")
    names = [word.strip().lower().replace("-", "_") for word in words if word.strip()]
    if unknown := [word for word in names if word not in choices]:
        raise ValueError(
            f"{OPTIONS[name].flag} ({name}) cannot take {unknown[0]!r}; the known ones are {', '.join(choices)}"
        )
    return names


def _pairs(options: Options) -> list[tuple[str, Any]]:
    return [(name, one) for name, value in options.items() for one in (value if isinstance(value, list) else [value])]


def flags(options: Options) -> str:
    """As they would be typed."""
    return " ".join(OPTIONS[name].flag + f"={value}" * (value is not True) for name, value in _pairs(options))


def encode(options: Options) -> str:
    return ",".join(["fa2", *(name + f"={value}" * (value is not True) for name, value in _pairs(options))])


def decode(*texts: str) -> Options:
    """Later texts override earlier ones, and add to their lists. What another release wrote and we lack is skipped."""
    options: Options = {}
    for name, _, value in (word.partition("=") for word in ",".join(texts).split(",")):
        if name in OPTIONS and OPTIONS[name].choices:
            options[name] = sorted({*options.get(name, ()), value} & {*OPTIONS[name].choices})
        elif name in OPTIONS or name == "announced":
            options[name] = value or options.get(name, True)
    return options


def current() -> Options:
    return decode(os.environ.get(ENVIRONMENT_VARIABLE, ""))


def remember(options: Options) -> None:
    os.environ[ENVIRONMENT_VARIABLE] = encode(decode(encode(current()), encode(options)))


def turn_on(options: Options) -> None:
    """Serve the alias with these options and those that are on already."""
    remember(options)
    alias.serve()
    for name, value in current().items():
        if name in OPTIONS:
            OPTIONS[name].turn_on(value)
