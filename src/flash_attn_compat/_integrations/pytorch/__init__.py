"""`install(sdpa=True)`: PyTorch's own attention runs on our CPU kernels. docs/models.md describes what is served.

The hooks are kernels in PyTorch's dispatcher, so they are reached however a function was imported, and from C++.
This may run as part of the package's own import of torch, so each kernel is imported when it is first called.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

from ..after_import import after_import

_BELOW_AUTOGRAD = (
    "_scaled_dot_product_flash_attention_for_cpu",  # which is what compiled code calls
    "_scaled_dot_product_flash_attention_for_cpu_backward",
    "_native_multi_head_attention",  # the inference fast path of nn.MultiheadAttention and nn.TransformerEncoderLayer
)
_VARLEN = "_flash_attention_forward", "_flash_attention_forward_no_dropout_inplace", "_flash_attention_backward"
_libraries: list[Any] = []  # a library's kernels last as long as it does


@cache
def serve() -> None:
    after_import("torch", _register)
    after_import("torch._dynamo", _Hook.hide)
    serve_flex_attention()


@cache
def serve_flex_attention() -> None:
    after_import("torch.nn.attention.flex_attention", _replace_flex_attention)


def _register(torch: Any) -> None:
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    aten, keys = torch.ops.aten, torch.DispatchKey
    composite = partial(aten.scaled_dot_product_attention.default._op_dk, keys.CompositeImplicitAutograd)
    for key in "AutogradCPU", "CPU":  # inference mode skips the first
        library.impl("scaled_dot_product_attention", _Hook(_sdpa, composite), key)
    for name in _BELOW_AUTOGRAD:
        hook = _Hook(_before_the_backend, name, getattr(aten, name).default._handle, keys.BackendSelect)
        library.impl(name, hook, "BackendSelect", with_keyset=True)
    for name in filter(partial(hasattr, aten), _VARLEN):
        with suppress(RuntimeError):  # the redirection of CUDA has registered the same kernel
            library.impl(name, _Hook(_flash_operator, name), "CPU")


class _Hook(partial):
    @classmethod
    def hide(cls, dynamo: Any) -> None:
        """After a graph break, dynamo would compile a kernel as a frame of its own."""
        cls.__call__ = dynamo.disable(partial.__call__)  # type: ignore[method-assign]


def _sdpa(own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    out = _kernel("operators", "scaled_dot_product_attention")(*args, **kwargs)
    return own(*args, **kwargs) if out is None else out


def _before_the_backend(name: str, operator: Any, key: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _kernel("operators", name)(*args, **kwargs) or operator.redispatch_boxed(keys.remove(key), *args, **kwargs)


def _flash_operator(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _kernel("flash_operators", name)(*args, **kwargs)


@cache
def _kernel(module: str, name: str) -> Callable[..., Any]:
    return import_module(f".{module}", __name__).KERNELS[name]


def _replace_flex_attention(flex: ModuleType) -> None:
    """The function gets new code, so that those who have imported it already get that too."""
    function = flex.flex_attention
    own = FunctionType(function.__code__, vars(flex), function.__name__, function.__defaults__)
    own.__kwdefaults__, own.__annotations__ = function.__kwdefaults__, function.__annotations__
    function.__wrapped__ = vars(flex)["_own_flex_attention"] = own
    function.__code__ = _flex_attention.__code__


def _flex_attention(*args: Any, **kwargs: Any) -> Any:
    """It runs with the globals of PyTorch's module."""
    from flash_attn_compat._integrations.pytorch.flex import flex_attention

    return flex_attention(*args, **kwargs)
