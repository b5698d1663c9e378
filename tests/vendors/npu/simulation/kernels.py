"""The simulated kernels, by the name of their operator."""

from functools import partial

import torch

from . import block_sparse, delta_rule, fusion, infer, prompt
from .machine import MACHINE, bind, require

KERNELS = {
    "npu_fusion_attention": fusion.forward,
    "npu_fusion_attention_v2": partial(fusion.forward, v2=True),
    "npu_fusion_attention_grad": fusion.backward,
    "npu_fusion_attention_grad_v2": fusion.backward,
    "npu_fused_infer_attention_score": infer.forward,
    "npu_prompt_flash_attention": prompt.forward,
    "npu_block_sparse_attention": block_sparse.forward,
    "npu_block_sparse_attention_backward": block_sparse.backward,
    "npu_chunk_gated_delta_rule": delta_rule.chunk,
    "npu_recurrent_gated_delta_rule": delta_rule.recurrent,
}


def call(operator, args, kwargs):
    """Run an operator of the npu namespace on CPU tensors."""
    name, schema = operator.overloadpacket.__name__, operator._schema
    arguments = bind(schema, args, kwargs)
    arguments.deterministic = torch.are_deterministic_algorithms_enabled()
    require((MACHINE.chip == "310P") == (name == "npu_prompt_flash_attention"), "the 310P has an operator of its own")
    MACHINE.calls.append((name, arguments))
    results = KERNELS[name](arguments)
    # The gradients of pse, rope and sinks follow, as far as the release has them.
    return results if len(schema.returns) == 1 else (*results, *[None] * (len(schema.returns) - len(results)))
