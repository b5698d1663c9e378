"""npu_prompt_flash_attention, as far as the 310P has it."""

import torch

from .machine import require
from .softmax import weights


def forward(a):
    q, k, v, mask = a.query, a.key, a.value, a.atten_mask
    (batch, heads, seqlen_q, size), seqlen_k = q.shape, k.shape[2]
    require(a.input_layout == "BNSD" and all(x.is_contiguous() for x in (q, k, v)), "only contiguous BNSD is simulated")
    require(q.dtype == k.dtype == v.dtype == torch.float16, "the 310P has only fp16")
    require(k.shape == v.shape == (batch, heads, seqlen_k, size) and a.num_key_value_heads == 0, "there is no GQA")
    require(batch <= 128 and a.num_heads == heads <= 256 and max(seqlen_q, seqlen_k) <= 65535, "B, N and S")
    require(size % 16 == 0 and 16 < size <= 512, "D is aligned, and 16 would be read as the NZ format")
    require(a.sparse_mode == 0 and a.actual_seq_lengths is a.actual_seq_lengths_kv is a.pse_shift is None, "no lengths")
    require(a.pre_tokens == 2**31 - 1 and a.next_tokens in (0, 2**31 - 1), "the window is open or causal")
    hidden = torch.tensor(False)
    if mask is not None:
        require(mask.dtype == torch.bool and mask.shape == (seqlen_q, seqlen_k), "the mask is bool [S, S]")
        require(seqlen_q == seqlen_k and seqlen_q % 16 == 0, "a mask needs equal and aligned lengths")
        require(not mask.all(1).any(), "every row sees a key")
        require(a.next_tokens or not (~mask).triu(1).any(), "next_tokens agrees with the mask")
        hidden = mask
    products = (q.float() @ k.float().mT).clamp(-65504, 65504)  # they are kept in fp16, which saturates on this chip
    return (weights(products * a.scale_value, hidden)[0] @ v.float()).half()
