"""Autocast and gradient scaling on the real device."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import torch

from .callers import Function, always, for_program, on_import, program_asks, wrap
from .gpu import GPU, HOST, converting, names_cuda
from .interception import meeting
from .marks import BACKEND, place_of
from .private import aten_operator, aten_operators, has_kernel, map_tensors, operators_with_kernel, override, tensors_in

# CUDA's autocast casts the arguments of these, and the CPU's does not. Without that, fp16 would overflow here where it
# does not there, and arguments of mixed dtypes would be refused.
_IN_FP32 = """
    acos asin cosh cosine_similarity cumprod cumsum dist erfinv exp expm1 group_norm layer_norm linalg_vector_norm log
    log10 log1p log2 log_softmax.int logsumexp norm.Scalar norm.ScalarOpt_dim pow.Scalar pow.Tensor_Scalar
    pow.Tensor_Tensor reciprocal renorm rms_norm rsqrt sinh softmax.int softplus sum sum.dim_IntList tan
    upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_trilinear3d _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d
"""
_IN_AUTOCAST_DTYPE = "addmv addr einsum gru_cell linalg_multi_dot lstm_cell mv rnn_relu_cell rnn_tanh_cell"
_IN_WIDEST_DTYPE = "addcdiv addcmul atan2 bilinear cross dot index_put scatter_add tensordot vdot"
# Only the CPU's autocast handles these, and it refuses bf16 in an fp16 region, or fp16 in a bf16 one.
_LEFT_ALONE = "cat stack"
# The CPU's autocast runs these in fp32, and CUDA's keeps their dtype.
_LEFT_ALONE += " avg_pool3d reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d replication_pad3d"
_MARKED = BACKEND.lower()
AUTOCAST = "ipu"  # an absent backend, under whose name the state of the host's autocast is kept
_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)
_libraries: list[torch.library.Library] = []  # a library's kernels last as long as it does


def patch() -> None:
    wrap(torch.autocast, "__init__", _init)
    wrap(torch.autocast, "__enter__", _enter)
    wrap(torch.autocast, "__exit__", _exit)
    wrap(torch.GradScaler, "__init__", _scaler)
    for name in "custom_fwd", "custom_bwd":
        wrap(torch.amp, name, converting(GPU.kind, "device_type"))
    if GPU.real.type == "cpu":
        the_hosts = operators_with_kernel("AutocastCPU")
        _follow_cudas_rules()
        if GPU.is_split:
            _keep_the_hosts_apart(the_hosts)


def _keep_the_hosts_apart(the_hosts: set[str]) -> None:
    """The CPU's autocast is CUDA's. That of the marks is on with either, and borrows the CPU's kernels."""
    key, cpu_key = f"Autocast{BACKEND}", torch._C.DispatchKey.AutocastCPU

    def kernel(name: str, /, *args: Any, **kwargs: Any) -> Any:
        operator = aten_operator(name)
        side = AUTOCAST if meeting([(place_of(x), x.dim()) for x in tensors_in(args)]) is HOST else "cpu"
        enabled = torch.is_autocast_enabled(side) and (side == "cpu" or name in the_hosts)
        with _state("cpu", enabled, torch.get_autocast_dtype(side)), _state(_MARKED, False):
            return operator._op_dk(cpu_key, *args, **kwargs) if enabled else operator(*args, **kwargs)

    _libraries.extend([everywhere := torch.library.Library("_", "IMPL"), aten := torch.library.Library("aten", "IMPL")])
    everywhere.fallback(torch.library.fallthrough_kernel, key)
    for name in operators_with_kernel("AutocastCPU") - {*_LEFT_ALONE.split()}:
        aten.impl(name, partial(kernel, name), key)
    torch.set_autocast_dtype(AUTOCAST, torch.bfloat16)
    on_import("flash_attn_compat._core.dispatch.tensors", lambda module: wrap(module, "autocast_name", _by_side))
    for verb in "is_autocast{}_enabled", "get_autocast{}_dtype", "set_autocast{}_enabled", "set_autocast{}_dtype":
        real = getattr(torch, verb.format(""))
        for_program(torch, verb.format("_cpu"), partial(_for_its_side, real, "cpu"))
        for_program(torch, verb.format(""), partial(_for_its_side, real))


def _by_side(real: Function) -> Function:
    return lambda q: AUTOCAST if not torch.compiler.is_compiling() and place_of(q) is HOST else real(q)


def _for_its_side(real: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Reads or sets the state of an autocast. With no device's type, it is CUDA's."""
    args = (*args, *kwargs.values())
    kind, *value = args if args and isinstance(args[0], str) else ("cuda", *args)
    if kind == "cuda" and value:
        real("cpu", *value)
    result = real(AUTOCAST if kind == "cpu" else kind, *value)
    if value:
        _let_the_marks_follow()
    return result


def _let_the_marks_follow() -> None:
    if GPU.is_split:
        torch.set_autocast_enabled(_MARKED, torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled(AUTOCAST))


@contextmanager
def _state(kind: str, enabled: bool, dtype: torch.dtype | None = None) -> Iterator[None]:
    before = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
    _set_state(kind, enabled, dtype or before[1])
    try:
        yield
    finally:
        _set_state(kind, *before)


def _follow_cudas_rules() -> None:
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    policies: dict[str, Function] = {
        _IN_FP32: always(torch.float32),
        _IN_AUTOCAST_DTYPE: lambda dtypes: torch.get_autocast_dtype("cpu"),
        _IN_WIDEST_DTYPE: lambda dtypes: reduce(torch.promote_types, dtypes, torch.bool),
    }
    for names, policy in policies.items():
        for operator in aten_operators(names):
            if has_kernel(operator, "AutocastCUDA") and not has_kernel(operator, "AutocastCPU"):  # in this release
                library.impl(operator, _casting(operator, policy), "AutocastCPU")
    for operator in aten_operators(_LEFT_ALONE):
        override(library, operator, torch.library.fallthrough_kernel, "AutocastCPU")


def _init(real: Function) -> Function:
    def init(self: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None) -> None:
        if names_cuda(device_type):
            dtype = dtype or torch.get_autocast_dtype("cuda")
        elif device_type == "cpu" and GPU.is_split and (program_asks() or isinstance(self, torch.cpu.amp.autocast)):
            device_type = AUTOCAST
        # Only CUDA's class accepts float32, to cast half-precision operands up, but the kernels can do it anywhere.
        real(self, GPU.kind(device_type), torch.float16 if dtype == torch.float32 else dtype, enabled, cache_enabled)
        self.fast_dtype = dtype or self.fast_dtype

    return init


def _enter(real: Function) -> Function:
    """CUDA's state follows the real device's, since that is what `is_autocast_enabled()` and its kin report."""

    def enter(self: Any) -> Any:
        self.cuda_state = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
        result = real(self)
        if self.device == GPU.real.type:
            _set_state("cuda", torch.is_autocast_enabled(self.device), self.fast_dtype)
        _let_the_marks_follow()
        return result

    return enter


def _exit(real: Function) -> Function:
    def leave(self: Any, *error: Any) -> Any:
        _set_state("cuda", *self.cuda_state)
        result = real(self, *error)
        _let_the_marks_follow()
        return result

    return leave


def _set_state(kind: str, enabled: bool, dtype: torch.dtype) -> None:
    torch.set_autocast_enabled(kind, enabled)
    torch.set_autocast_dtype(kind, dtype)


def _scaler(real: Function) -> Function:
    return lambda self, device="cuda", *args, **kwargs: real(self, GPU.kind(str(device)), *args, **kwargs)


def _casting(operator: Function, policy: Function) -> Function:
    """`policy` chooses the dtype, from those of the arguments."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        dtype = policy(x.dtype for x in tensors_in(args) if x.dtype in _CASTABLE)
        torch.set_autocast_enabled("cpu", False)
        try:
            return operator(*map_tensors(lambda x: x.to(dtype) if x.dtype in _CASTABLE else x, args), **kwargs)
        finally:
            torch.set_autocast_enabled("cpu", True)

    return kernel
