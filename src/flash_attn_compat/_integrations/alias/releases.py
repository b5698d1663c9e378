"""Making the alias's modules behave as the earlier release that the placeholder stands for."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ... import flash_attn_interface as ours
from ..._core.mirror.earlier_releases import disguised
from ...flash_attn_interface._earlier_passes import PACKED_LSE, eight_results, padded_lse

Release = tuple[int, ...]
Function = Callable[..., Any]

# The release that brought an argument. A release's order is today's, without those that came later.
_ADDED = {
    name: release
    for release, names in {
        (2, 2, 3): "rotary_cos rotary_sin rotary_interleaved",
        (2, 3, 0): "window_size left right seqused_k",
        (2, 3, 1): "cache_batch_idx",
        (2, 4, 0): "alibi_slopes",
        (2, 4, 1): "deterministic",
        (2, 5, 0): "block_table",
        (2, 6, 0): "softcap",
        (2, 6, 1): "cache_leftpad leftpad_k",
    }.items()
    for name in names.split()
}
_PASSES = [f"_flash_attn{layout}_{way}" for layout in ("", "_varlen") for way in ("forward", "backward")]
_CLASSES = {  # their `apply` took the arguments of these functions
    "FlashAttnFunc": "flash_attn_func",
    "FlashAttnKVPackedFunc": "flash_attn_kvpacked_func",
    "FlashAttnVarlenFunc": "flash_attn_varlen_func",
    "FlashAttnVarlenKVPackedFunc": "flash_attn_varlen_kvpacked_func",
}
_LAST_ALIGNED = (2, 1)  # before it, a causal mask lined up the first query with the first key


def changed_in(release: Release, module: str, names: dict[str, Any]) -> dict[str, Any]:
    """What replaces some of today's `names` in that module."""
    if release >= (2, 7):
        return {}
    if module == "flash_attn.bert_padding":
        return {"unpad_input": names["unpad_input_legacy"]}
    if module == "flash_attn.flash_attn_interface":
        return _interface(release, names)
    if module == "flash_attn_2_cuda":
        return _extension(release, names)
    if module == "flash_attn.modules.mha" and release < _LAST_ALIGNED:
        layers = {name: names[name] for name in ("CrossAttention", "FlashCrossAttention")}
        return {
            name: type(name, (layer,), {"forward": _square_only(layer.forward, release), "__module__": module})
            for name, layer in layers.items()
        }
    return {}


def _interface(release: Release, names: dict[str, Any]) -> dict[str, Any]:
    changed: dict[str, Any] = {name: _windowless_pass(names[name], release) for name in _PASSES}
    if release < (2, 6, 1):
        changed |= {name: _public(names[name], release) for name in ours.__all__}
    if release < _LAST_ALIGNED:
        changed |= {name: _square_only(changed[name], release) for name in _PASSES}
        for name, function in _CLASSES.items():
            changed[name] = type(name, (names[name],), {"apply": staticmethod(changed[function])})
    if names["flash_attn_gpu"] is ours.flash_attn_gpu:
        extension = changed["flash_attn_cuda"] = changed["flash_attn_gpu"] = ModuleType("flash_attn_2_cuda")
        vars(extension).update(_extension(release, vars(ours.flash_attn_gpu)))
    if release < (2,):
        changed["flash_attn_func"] = _flash_attn_func_1(changed["flash_attn_func"])
    return changed


def _extension(release: Release, names: dict[str, Any]) -> dict[str, Any]:
    changed = {name: _eight_results(names[name]) for name in ("fwd", "varlen_fwd")}
    changed |= {name: names[name] for name in ("bwd", "varlen_bwd", "fwd_kvcache")}
    return {name: _square_only(one, release) for name, one in changed.items()} if release < _LAST_ALIGNED else changed


def _eight_results(function: Function) -> Function:
    """2.6's extension took today's arguments, so a call does not show that it expects more results."""

    def call(*args: Any) -> Any:
        results = function(*args)
        return results if len(results) == 8 else list(eight_results(results, dict(zip("qkv", args, strict=False))))

    return disguised(call, function)


def _order(function: Function, release: Release) -> list[str]:
    return [name for name in inspect.getfullargspec(function).args if _ADDED.get(name, ()) <= release]


def _public(function: Function, release: Release) -> Function:
    order = _order(function, release)

    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) > len(order):
            raise TypeError(f"{function.__name__}() took at most {len(order)} arguments in that release of flash-attn")
        given = dict(**dict(zip(order[: len(args)], args, strict=True)), **kwargs)
        if release < _LAST_ALIGNED and given.get("causal") and _lengths_differ(given):
            return _causal_from_the_start(**given)
        result, offsets = function(**given), given.get("cu_seqlens_q", given.get("cu_seqlens"))
        if release < (2, PACKED_LSE) and given.get("return_attn_probs") and offsets is not None:
            longest = int(given["max_seqlen_q" if "max_seqlen_q" in given else "max_seqlen"])
            return result[0], padded_lse(result[1], offsets, longest), result[2]
        return result

    return disguised(call, function)


def _windowless_pass(function: Function, release: Release) -> Function:
    """A call without a window looks like one of today's, so this gives it the window that tells the release."""
    place = list(inspect.signature(function).parameters).index("window_size_left")
    defaults = {"window_size": (-1, -1), "softcap": 0.0} if release >= (2, PACKED_LSE) else {"window_size": (-1, -1)}

    def call(*args: Any, **kwargs: Any) -> Any:
        is_earlier = len(args) <= place and "window_size_left" not in kwargs
        return function(*args, **(defaults | kwargs if is_earlier else kwargs))

    return disguised(call, function)


def _lengths_differ(given: dict[str, Any]) -> bool:
    """False too where the arguments are bad, which the function then reports."""
    queries, keys = given.get("cu_seqlens_q", given.get("cu_seqlens")), given.get("cu_seqlens_k")
    if isinstance(queries, Tensor) and isinstance(keys, Tensor):
        return queries is not keys and not queries.equal(keys)
    q, k = given.get("q"), given.get("k", given.get("kv"))
    return isinstance(q, Tensor) and isinstance(k, Tensor) and q.dim() == 4 and q.shape[1:2] != k.shape[1:2]


def _causal_from_the_start(q: Tensor, **given: Any) -> Any:
    k, v = given.pop("kv").unbind(-3) if "kv" in given else (given.pop("k"), given.pop("v"))
    given = {"dropout_p": 0.0} | given
    if "cu_seqlens_q" in given:
        return ours.flash_attn_unpadded_func(q, k, v, **given)
    batch, queries, keys = *q.shape[:2], k.shape[1]
    offsets = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    out = ours.flash_attn_unpadded_func(q, k, v, offsets * queries, offsets * keys, queries, keys, **given)
    return out.unflatten(0, (batch, queries))


def _square_only(function: Function, release: Release) -> Function:
    order = _order(function, release)

    def call(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(order, args, strict=False)) | kwargs
        causal = getattr(given.get("self"), "causal", False) if given.get("causal") is None else given["causal"]
        if causal and _lengths_differ(given):
            raise NotImplementedError(
                "before flash-attn 2.1, a causal mask lined up the first query with the first key. For queries and "
                f"keys of different lengths, {function.__qualname__} lacks that mask; use flash_attn_varlen_func"
            )
        return function(*args, **kwargs)

    return disguised(call, function)


def _flash_attn_func_1(later: Function) -> Function:
    """In flash-attn 1, this name belonged to a function of packed sequences."""

    def packed(qkv: Tensor, cu_seqlens: Tensor, dropout_p: float, max_s: int, *args: Any, **kwargs: Any) -> Any:
        return ours.flash_attn_unpadded_qkvpacked_func(qkv, cu_seqlens, max_s, dropout_p, *args, **kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        takes_v = isinstance(args[2] if len(args) > 2 else kwargs.get("v"), Tensor)
        return (later if takes_v else packed)(*args, **kwargs)

    return disguised(call, later)
