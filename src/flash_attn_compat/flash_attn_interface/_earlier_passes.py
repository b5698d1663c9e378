"""The private passes, such as `_flash_attn_forward`, and the extension's, as they were called before flash-attn 2.7.

The arguments tell the releases apart, and a caller gets the results that its release gave.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.attention.sequences import locate_tokens
from .._core.checks import check_shape, check_tensor, integer
from .._core.mirror.earlier_releases import T, disguised

# The arguments after `causal`, by the minor version that brought them.
_FORWARD = {
    0: "return_softmax",
    3: "window_size return_softmax",
    4: "window_size alibi_slopes return_softmax block_table",
    6: "window_size softcap alibi_slopes return_softmax block_table leftpad_k seqused_k",
}
_BACKWARD = {
    0: "rng_state",
    3: "window_size rng_state",
    4: "window_size alibi_slopes deterministic rng_state",
    6: "window_size softcap alibi_slopes deterministic rng_state",
}
PACKED_LSE = 6  # before it, a varlen pass's log-sum-exp was (batch, heads, max_seqlen_q)


def earlier_forms(function: T) -> T:
    """Let a private pass take the earlier calls too."""
    parameters = inspect.signature(function).parameters
    names, is_backward = list(parameters), "dout" in parameters
    shared = names[: names.index("window_size_left")]
    needs_window = parameters["window_size_left"].default is inspect.Parameter.empty

    def translate(*args: Any, **kwargs: Any) -> Any:
        minor = _release(args[len(shared) :], kwargs, needs_window)
        if minor is None:
            return function(*args, **kwargs)
        order = shared + (_BACKWARD if is_backward else _FORWARD)[minor].split()
        if len(args) > len(order):
            raise TypeError(f"{function.__name__}() took at most {len(order)} arguments in flash-attn 2.{minor}")
        given: dict[str, Any] = {"softcap": 0.0, "alibi_slopes": None}
        given |= dict(**dict(zip(order[: len(args)], args, strict=True)), **kwargs)
        if missing := [name for name in shared if name not in given]:
            raise TypeError(f"{function.__name__}() is missing the arguments {', '.join(missing)}")
        given["window_size_left"], given["window_size_right"] = given.pop("window_size", (-1, -1))
        if is_backward:
            return _backward(function, given)
        return eight_results(function(**given), given, padded=minor < PACKED_LSE)

    return disguised(translate, function)


def added_later(*newest_first: dict[str, Any]) -> Callable[[T], T]:
    """Let a pass of the extension take fewer arguments. Each dict has what one release added, with neutral values."""

    def decorate(function: Any) -> Any:
        names = list(inspect.signature(function).parameters)

        def translate(*args: Any) -> Any:
            absent: dict[str, Any] = {}
            for added in newest_first:
                if len(args) + len(absent) < len(names):
                    absent |= added
            if not absent or len(args) + len(absent) != len(names):
                return function(*args)
            given = absent | dict(zip([name for name in names if name not in absent], args, strict=True))
            if "dout" in given:
                _pack_lse(given)
            results = function(*(given[name] for name in names))
            return results if "dout" in given else list(eight_results(results, given, padded="softcap" in absent))

        return disguised(translate, function)

    return decorate


def padded_lse(lse: Tensor, cu_seqlens_q: Tensor, length: int) -> Tensor:
    """From (heads, total_q) to (batch, heads, length), with -inf past each sequence's end."""
    tokens = cu_seqlens_q[:-1, None] + torch.arange(length, device=lse.device)
    lse = torch.nn.functional.pad(lse, (0, 1), value=-torch.inf)
    return lse[:, tokens.where(tokens < cu_seqlens_q[1:, None], -1)].transpose(0, 1).contiguous()


def _release(rest: tuple[Any, ...], kwargs: dict[str, Any], needs_window: bool) -> int | None:
    """The minor version that a call was written for, or None for today's. `rest` follows `causal` by position."""
    if "window_size_left" in kwargs or "window_size_right" in kwargs:
        return None
    if "window_size" in kwargs or (rest and isinstance(rest[0], (tuple, list))):
        if "softcap" in kwargs or (len(rest) > 1 and type(rest[1]) in (int, float)):
            return 6
        return 3 if len(rest) == 2 and not kwargs else 4
    return 0 if len(rest) <= 1 and (needs_window or any(isinstance(x, bool) for x in rest)) else None


def eight_results(results: Any, given: dict[str, Any], *, padded: bool = False) -> tuple[Tensor, ...]:
    out, lse, *others = results
    if padded and "cu_seqlens_q" in given:
        lse = padded_lse(lse, given["cu_seqlens_q"], integer("max_seqlen_q", given["max_seqlen_q"]))
    return out, given["q"], given["k"], given["v"], out, lse, *others


def _backward(function: Any, given: dict[str, Any]) -> tuple[Tensor, ...]:
    for name in "qkv":
        check_tensor(name, given[name])
    _pack_lse(given)
    given["softmax_lse"] = _as_stored(given["softmax_lse"], given["q"])
    buffers = {f"d{x}": torch.empty_like(given[x]) if given[f"d{x}"] is None else given[f"d{x}"] for x in "qkv"}
    return *buffers.values(), function(**{"deterministic": False} | given | buffers)


def _pack_lse(given: dict[str, Any]) -> None:
    """Undo `padded_lse` among a backward pass's arguments."""
    lse, cu_seqlens_q = given["softmax_lse"], given.get("cu_seqlens_q")
    if not (isinstance(lse, Tensor) and lse.dim() == 3 and isinstance(cu_seqlens_q, Tensor)):
        return
    check_shape("softmax_lse", lse, batch=len(cu_seqlens_q) - 1, heads=None, max_seqlen_q=None)
    if cu_seqlens_q.is_cpu and (cu_seqlens_q.diff() > lse.shape[2]).any():
        raise ValueError(f"softmax_lse has {lse.shape[2]} entries for each sequence, fewer than the longest needs")
    sequence, place = locate_tokens(cu_seqlens_q, len(given["q"]))
    place = place.clamp(max=lse.shape[2] - 1)  # which moves only the padding after the last sequence
    given["softmax_lse"] = lse[sequence, :, place].T.contiguous()


def _as_stored(lse: Any, q: Tensor) -> Any:
    """Upstream's kernel reads the memory and not the shape, so it takes a transposed view of its own log-sum-exp."""
    if not isinstance(lse, Tensor) or lse.dim() != 4 or q.dim() != 4:
        return lse
    stored = lse.permute(sorted(range(4), key=lse.stride, reverse=True))
    shape = [q.shape[0], q.shape[2], q.shape[1]]
    is_view = stored.is_contiguous() and list(stored.squeeze().shape) == [size for size in shape if size != 1]
    return stored.view(shape) if is_view else lse
