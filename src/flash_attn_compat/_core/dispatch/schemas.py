"""The operators' schemas. Exported programs hold them, so the order of a released argument never changes.

A field that no release had yet follows those listed here, and is optional. List it when it is released.
"""

import json
from collections.abc import Collection

from .fields import Field

_ATTENTION = (
    "q k v qv cu_seqlens_q cu_seqlens_k seqused_q seqused_k cache_leftpad cache_batch_idx block_table k_scale v_scale "
    "qk_descale v_descale alibi_slopes s_aux block_indices block_mask seed softmax_scale window_left window_right "
    "attention_chunk softcap dropout_p max_seqlen_q max_seqlen_k block_q block_k num_splits deterministic from_cache "
    "needs_lse needs_dropout_mask needs_grad backend"
)
_ATTENTION_OPTIONAL = "dialect fp8_q attn_mask key_ranges tree_mask attn_bias needs_bias_grad"
_NEW_TOKENS = "k_new v_new cu_seqlens_k_new rotary_cos rotary_sin rotary_seqlens rotary_interleaved"
_DELTA_RULE = "q k v g beta initial_state cu_seqlens scale l2norm output_final_state recurrent needs_grad backend"
_DELTA_RULE_OPTIONAL = "cu_seqlens_cpu use_graph"
# The required and the optional arguments of format 1.
_RELEASED = {
    "forward": (_ATTENTION, _ATTENTION_OPTIONAL),
    "dropout_mask": (_ATTENTION, _ATTENTION_OPTIONAL),
    "backward": (f"out lse dout {_ATTENTION}", _ATTENTION_OPTIONAL),
    "backward_with_bias": (f"out lse dout {_ATTENTION}", _ATTENTION_OPTIONAL),
    "append": (f"{_ATTENTION} {_NEW_TOKENS}", _ATTENTION_OPTIONAL),
    "delta_rule": (_DELTA_RULE, _DELTA_RULE_OPTIONAL),
    "delta_rule_backward": (f"dout dfinal_state {_DELTA_RULE}", _DELTA_RULE_OPTIONAL),
}


def schema_of(operator: str, fields: dict[str, Field], mutates: Collection[str], outputs: int) -> tuple[list[str], str]:
    """The names of the operator's arguments in their order, and its schema."""
    required, optional = (names.split() for names in _RELEASED[operator])
    names = list(dict.fromkeys([*required, *optional, *fields]))

    def argument(name: str) -> str:
        *_, spelled, default = fields[name]
        spelled = spelled.replace("Tensor", f"Tensor({name}!)") if name in mutates else spelled
        default = json.dumps(default) if isinstance(default, str) else default
        return f"{spelled} {name}" if name in required else f"{spelled} {name}={default}"

    returns = "Tensor" if outputs == 1 else f"({', '.join(['Tensor'] * outputs)})"
    return names, f"{operator}({', '.join(map(argument, names))}) -> {returns}"
