"""`torch.ops.flash_attn`, which libraries call, and name in their policies for activation checkpointing."""

from functools import cache

from torch.library import CustomOpDef, custom_op

from .... import flash_attn_interface as interface

_QKV = "Tensor q, Tensor k, Tensor v"
_GRADIENTS = f"Tensor dout, {_QKV}, Tensor out, Tensor softmax_lse, Tensor(a!)? dq, Tensor(b!)? dk, Tensor(c!)? dv"
_LENGTHS = "Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_seqlen_q, SymInt max_seqlen_k"
_SCORES = "float dropout_p, float softmax_scale, bool causal"
_MASK = "SymInt window_size_left, SymInt window_size_right, float softcap, Tensor? alibi_slopes"
_RESULTS = "(Tensor, Tensor, Tensor, Tensor)"
_SCHEMAS = {
    "_flash_attn_forward": f"({_QKV}, {_SCORES}, {_MASK}, bool return_softmax) -> {_RESULTS}",
    "_flash_attn_varlen_forward": (
        f"({_QKV}, {_LENGTHS}, {_SCORES}, SymInt window_size_left=-1, SymInt window_size_right=-1, float softcap=0., "
        "Tensor? alibi_slopes=None, bool return_softmax=False, Tensor? block_table=None, Tensor? leftpad_k=None, "
        f"Tensor? seqused_k=None, bool zero_tensors=False) -> {_RESULTS}"
    ),
    "_flash_attn_backward": f"({_GRADIENTS}, {_SCORES}, {_MASK}, bool deterministic, Tensor? rng_state=None) -> Tensor",
    "_flash_attn_varlen_backward": (
        f"({_GRADIENTS}, {_LENGTHS}, {_SCORES}, {_MASK}, bool deterministic, Tensor? rng_state=None, "
        "bool zero_tensors=False) -> Tensor"
    ),
}


@cache  # which also keeps the operators alive
def register() -> list[CustomOpDef]:
    """Define upstream's four operators. As with any `custom_op`, a project's own definitions may replace them."""
    operators = []
    for name, schema in _SCHEMAS.items():
        function, written = getattr(interface, name), ("dq", "dk", "dv") if name.endswith("backward") else ()
        operators.append(custom_op(f"flash_attn::{name}", function, mutates_args=written, schema=schema))
        operators[-1].register_fake(function)
    return operators
