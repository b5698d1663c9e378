"""What a call costs on its way to a vendor's kernel, measured on the CPU with a kernel that does nothing."""

import inspect
import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from packaging.version import Version
from torch import Tensor

from .. import fa3, use_backend
from .. import flash_attn_interface as fa2
from ..backends import flash, pytorch
from ..backends.cpu import BACKEND as CPU
from ..backends.flash import packages
from ..backends.flash.generation import Generation
from ..backends.pytorch import nvidia_efficient, nvidia_flash, operators
from ..core.attention import kv_cache
from ..core.attention.plans import forget_plans
from ..core.dispatch.router import ENVIRONMENT_VARIABLE

Form = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
Patches = list[AbstractContextManager[Any]]


class Route(NamedTuple):
    prefix: str
    patches: Callable[[], Patches]
    forms: tuple[str, ...]
    appends: bool = False  # whether the kernel itself writes new tokens to the cache


_ROWS = torch.arange(2)[:, None]
_FA4_PARAMETERS = (
    "q k v qv cu_seqlens_q cu_seqlens_k seqused_q seqused_k max_seqlen_q max_seqlen_k page_table softmax_scale causal "
    "softcap window_size_left window_size_right learnable_sink num_splits return_lse out"
)
_SIGNATURES = {
    flash.FA2: {
        "forward": inspect.signature(fa2._flash_attn_forward),
        "varlen_forward": inspect.signature(fa2._flash_attn_varlen_forward),
        "kvcache": inspect.signature(fa2.flash_attn_with_kvcache),
    },
    flash.FA3: {"forward": inspect.signature(fa3._flash_attn_forward)},
    flash.FA4: {
        "forward": inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in _FA4_PARAMETERS.split()]
        )
    },
}


def overhead_microseconds(rounds: int = 41, calls: int = 200) -> dict[str, float]:
    """Microseconds that each form of call takes beyond calling the kernel. A name without a prefix is FA2's."""
    forms = _forms()
    usual = ("dense", "varlen", "decode", "append")
    routes = [
        Route("", partial(_flash_attn, flash.FA2, 80), usual, appends=True),
        Route("fa3-", partial(_flash_attn, flash.FA3, 90), usual, appends=True),
        Route("fa4-", partial(_flash_attn, flash.FA4, 100), usual),
        Route("torch-flash-", partial(_torch, "nvidia", (8, 0)), usual),
        Route("torch-efficient-", partial(_torch, "nvidia", (7, 5)), ("mha", *usual)),
        Route("torch-cpu-", partial(_torch, "cpu", (0, 0)), usual),
    ]

    def seconds(fn: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> float:
        start = time.thread_time()
        for _ in range(calls):
            fn(*args, causal=True, **options)
        return (time.thread_time() - start) / calls

    found = {}
    for route in routes:
        with _routed(route.patches()):
            for name in route.forms:
                fn, args, more = forms[name]
                direct = _write_and_call if name == "append" and not route.appends else _kernel
                extras = (seconds(fn, args, more) - seconds(direct, args, more) for _ in range(rounds))
                found[route.prefix + name] = 1e6 * statistics.median(extras)
    return found


def _kernel(q: Tensor, *args: Any, **options: Any) -> tuple[Any, ...]:
    return q, None, None, None


def _write_and_call(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, cache_seqlens: Tensor, causal: bool
) -> tuple[Any, ...]:
    """What the caller of a kernel that cannot append has to do."""
    slots = _ROWS, cache_seqlens[:, None]
    k_cache[slots], v_cache[slots] = k, v
    return _kernel(q, k_cache, v_cache, seqused_k=cache_seqlens + 1, causal=causal)


def _forms() -> dict[str, Form]:
    """Causal calls, all but `mha` with GQA. They are small, so that filling or copying a tensor costs only its call."""
    q, kv = torch.zeros(2, 4, 4, 8, dtype=torch.half), torch.zeros(2, 4, 2, 8, dtype=torch.half)
    packed_q, packed_kv, step, new = q.flatten(0, 1), kv.flatten(0, 1), q[:, :1].clone(), kv[:, :1].clone()
    offsets, lengths = torch.tensor([0, 4, 8], dtype=torch.int32), torch.tensor([1, 3], dtype=torch.int32)
    return {
        "mha": (fa2.flash_attn_func, (q, q, q), {}),
        "dense": (fa2.flash_attn_func, (q, kv, kv), {}),
        "varlen": (fa2.flash_attn_varlen_func, (packed_q, packed_kv, packed_kv, offsets, offsets, 4, 4), {}),
        "decode": (fa2.flash_attn_with_kvcache, (step, kv, kv), {"cache_seqlens": lengths}),
        "append": (fa2.flash_attn_with_kvcache, (step, kv, kv, new, new), {"cache_seqlens": lengths}),
    }


def _flash_attn(generation: type[Generation], arch: int) -> Patches:
    """As though `_kernel` were that generation, on that GPU."""
    parameters = {role: signature.parameters for role, signature in _SIGNATURES[generation].items()}
    functions = dict.fromkeys((*parameters, "backward", "varlen_backward"), _kernel)
    package = packages.Package(Version("2.8.3"), functions, {"backward": {}, **parameters})
    return [
        mock.patch.object(flash.BACKEND, "devices", ("cpu",)),
        mock.patch.object(generation, "load", lambda: package),
        mock.patch.object(packages, "gpu_of", lambda device: packages.Gpu(arch)),
        _reading_nothing(),
    ]


def _reading_nothing() -> AbstractContextManager[Any]:
    """On CUDA, an append does not read the lengths on the host."""
    return mock.patch.object(kv_cache, "check_values", lambda request, new: None)


def _torch(family: str, capability: tuple[int, int]) -> Patches:
    """As though `_kernel` were each of PyTorch's fused operators, on that hardware."""
    aten = SimpleNamespace(
        _efficient_attention_forward=SimpleNamespace(default=_kernel),
        _scaled_dot_product_flash_attention_for_cpu=SimpleNamespace(default=lambda q, *args, **options: (q, None)),
    )
    return [
        mock.patch.object(CPU, "devices", ()),
        mock.patch.object(pytorch, "hardware", lambda device, width: pytorch.Hardware(family, capability, True)),
        mock.patch.object(nvidia_flash, "_ARGUMENTS", {"rng_state"}),  # which torch 2.6's operator lacks
        mock.patch.object(nvidia_flash, "_FORWARD", _kernel),
        mock.patch.object(nvidia_flash, "_FORWARD_INTO", _kernel),
        mock.patch.object(nvidia_efficient, "aten", aten),
        mock.patch.object(operators, "aten", aten),
        *([] if family == "cpu" else [_reading_nothing()]),
    ]


@contextmanager
def _routed(patches: Patches) -> Iterator[None]:
    """Apply the patches, and lift any pin."""
    with ExitStack() as stack:
        for patch in *patches, mock.patch.dict(os.environ), use_backend(None):
            stack.enter_context(patch)
        os.environ.pop(ENVIRONMENT_VARIABLE, None)
        for forget in flash.forget_packages, forget_plans:
            forget()
            stack.callback(forget)
        yield
