"""`flash_attn_3._C`. Importing it defines `torch.ops.flash_attn_3.fwd` and `bwd`, as loading the compiled one does."""

from collections.abc import Callable
from typing import Any

import torch

from ....fa3 import _extension

_Defaults = list[tuple[str, Any]]  # each optional argument's type and name, and its default


def _optional(kind: str, names: str) -> _Defaults:
    return [(f"{kind}? {name}", None) for name in names.split()]


def _written(names: str) -> _Defaults:
    return [(f"Tensor({name}!)? {name}", None) for name in names.split()]


_LENGTHS = [*_optional("Tensor", "seqused_q seqused_k"), *_optional("int", "max_seqlen_q max_seqlen_k")]
_MASK = [
    ("float? softmax_scale", None), ("bool is_causal", False),
    ("int window_size_left", -1), ("int window_size_right", -1),
]  # fmt: skip
_FORWARD = [
    *_optional("Tensor", "k_new v_new q_v"), *_written("out"),
    *_optional("Tensor", "cu_seqlens_q cu_seqlens_k cu_seqlens_k_new"), *_LENGTHS,
    *_optional("Tensor", "page_table kv_batch_idx leftpad_k rotary_cos rotary_sin seqlens_rotary"),
    *_optional("Tensor", "q_descale k_descale v_descale"), *_MASK,
    ("int attention_chunk", 0), ("float softcap", 0.0), ("bool is_rotary_interleaved", False),
    ("Tensor? scheduler_metadata", None), ("int num_splits", 0), ("bool? pack_gqa", None), ("int sm_margin", 0),
]  # fmt: skip
_BACKWARD = [
    *_written("dq dk dv"), *_optional("Tensor", "cu_seqlens_q cu_seqlens_k"), *_LENGTHS, *_MASK,
    ("float softcap", 0.0), ("bool deterministic", False), ("int sm_margin", 0),
]  # fmt: skip


def _define(function: Callable[..., Any], name: str, required: str, optional: _Defaults) -> None:
    tensors = required.split()

    @torch.no_grad()
    def kernel(*args: Any) -> Any:  # the dispatcher leaves out the trailing arguments that have their defaults
        return function(*args, *(default for _, default in optional[len(args) - len(tensors) :]))

    arguments = [f"Tensor {tensor}" for tensor in tensors] + [f"{typed}={default}" for typed, default in optional]
    _library.define(f"{name}({', '.join(arguments)}) -> (Tensor, Tensor, Tensor, Tensor)")
    _library.impl(name, kernel, "CompositeExplicitAutograd")


_library = torch.library.Library("flash_attn_3", "FRAGMENT")
if not hasattr(torch.ops.flash_attn_3, "fwd"):  # another library may have loaded its own build
    _define(_extension.fwd, "fwd", "q k v", _FORWARD)
    _define(_extension.bwd, "bwd", "dout q k v out softmax_lse", _BACKWARD)
