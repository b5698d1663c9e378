"""Code that a program compiles for CUDA. It cannot run here, so each way to build it says what to do instead."""

import os
import re
import shutil
import subprocess
import sys
from typing import Any

import torch

from .callers import Function, for_all, on_import, wrap
from .gpu import GPU


def patch() -> None:
    on_import("torch.utils.cpp_extension", _refuse_extensions)
    for_all(torch.cuda, "_compile_kernel", lambda *args, **kwargs: _refuse("inline CUDA code"))
    for name in "_create_jit_fn", "_create_multi_output_jit_fn":
        # The error waits for the call, since programs make these functions as they are imported.
        for_all(torch.cuda.jiterator, name, lambda *args, **kwargs: lambda *_, **__: _refuse("inline CUDA code"))
    wrap(subprocess.Popen, "__init__", _without_nvidias_tools)
    on_import(
        "deepspeed.ops.op_builder.builder", lambda module: wrap(module.OpBuilder, "jit_load", _refusing_its_sources)
    )
    on_import("deepspeed.ops.adam.fused_adam", _make_fused_adam_pytorchs)
    on_import("deepspeed.runtime.config", lambda config: wrap(config, "get_optimizer_params", _with_pytorchs_adam))


def _refuse(what: str, error: type[Exception] = NotImplementedError) -> None:
    raise error(
        f"{what} cannot be redirected to {GPU.real}. Turn on the program's plain PyTorch path, which is usually an "
        "option that turns fused or custom kernels off."
    )


def _without_nvidias_tools(real: Function) -> Function:
    """The error is the one that a program expects, if it is only looking for the tool."""

    def init(self: Any, args: Any, *others: Any, **kwargs: Any) -> None:
        command, *arguments = args if isinstance(args, list | tuple) and args else [args]
        is_path = isinstance(command, str | os.PathLike) and not kwargs.get("shell")
        tool = is_path and re.search(r"(?:^|[/\\])(nvcc|nvidia-smi)(\.exe)?$", str(command))
        if tool and not shutil.which(command):
            if tool[1] == "nvcc":
                _refuse(f"{command} is not installed, and the CUDA code that it would compile", FileNotFoundError)
            if arguments:
                raise FileNotFoundError(f"a query of {command} cannot be redirected. Turn the program's monitor off.")
            args = [sys.executable, "-Sc", f"print('CUDA is redirected to {GPU.real}.')"]  # its table is only logged
        real(self, args, *others, **kwargs)

    return init


def _refuse_extensions(cpp_extension: Any) -> None:
    for name in "load", "load_inline", "CUDAExtension":
        wrap(cpp_extension, name, _refusing_cuda_sources)


def _refusing_cuda_sources(real: Function) -> Function:
    def build(name: str, *args: Any, **kwargs: Any) -> Any:
        sources = kwargs.get("sources", args[:1])
        inline = real.__name__ == "load_inline" and (kwargs.get("cuda_sources") or any(args[1:2]))
        if real.__name__ == "CUDAExtension" or kwargs.get("with_cuda") or inline or ".cu'" in repr(sources):
            _refuse(f"the CUDA extension {name!r}")
        return real(name, *args, **kwargs)

    return build


def _refusing_its_sources(real: Function) -> Function:
    def jit_load(builder: Any, *args: Any, **kwargs: Any) -> Any:
        if any(str(source).endswith(".cu") for source in builder.sources()):
            _refuse(f"DeepSpeed's CUDA extension {builder.name!r}")
        return real(builder, *args, **kwargs)

    return jit_load


def _make_fused_adam_pytorchs(module: Any) -> None:
    def new(
        cls: type, params: Any, lr: float = 1e-3, bias_correction: bool = True, betas: Any = (0.9, 0.999),
        eps: float = 1e-8, adam_w_mode: bool = True, weight_decay: float = 0.0, amsgrad: bool = False,
        set_grad_none: bool = True,  # PyTorch's `zero_grad` drops the gradients too
    ) -> Any:  # fmt: skip
        if not bias_correction:
            _refuse("FusedAdam with bias_correction=False")
        kind = torch.optim.AdamW if adam_w_mode else torch.optim.Adam
        return kind(params, lr, tuple(betas), eps, weight_decay, amsgrad)

    fused = module.FusedAdam
    fused.__new__ = lambda cls, *args, **kwargs: new(cls, *args, **kwargs) if cls is fused else object.__new__(cls)


def _with_pytorchs_adam(real: Function) -> Function:
    """DeepSpeed compiles an Adam for an optimizer that is offloaded, unless its configuration asks for PyTorch's."""

    def get_optimizer_params(param_dict: dict[str, Any]) -> Any:
        params, kind = real(param_dict), str(param_dict.get("optimizer", {}).get("type"))
        return {**(params or {}), "torch_adam": True} if kind.lower() in ("adam", "adamw") else params

    return get_optimizer_params
