// One attention call. The fields are those of Python's Request, which has checked them.
#pragma once

#include <algorithm>
#include <vector>

#include "runtime/tensor.h"

namespace fac {

struct Sequence {
  Index q_row, q_start, seqlen_q, k_row, k_start, seqlen_k;
};

// A key's place in the first two axes of k and v.
struct Slot {
  Index row, token;
};

struct Problem {
  Tensor q, k, v, qv, block_table, k_scale, v_scale, qk_descale, v_descale, alibi_slopes, s_aux;
  Tensor block_indices, block_mask, seed;
  Tensor out, lse;  // written by the forward pass, and read by the backward pass. The forward pass can do without lse
  Tensor dout, dq, dk, dv;  // the gradients are contiguous fp32, and are added to
  std::vector<Sequence> sequences;
  double softmax_scale = 1, softcap = 0, dropout_p = 0;
  Index window_left = -1, window_right = -1, attention_chunk = 0, block_q = 0, block_k = 0, num_splits = 0;

  FAC_INLINE Index heads_k() const { return k.shape[2]; }
  FAC_INLINE Index group() const { return q.shape[2] / heads_k(); }
  FAC_INLINE Index head_dim() const { return q.shape[3]; }
  FAC_INLINE Index head_dim_v() const { return out.shape[3]; }
  FAC_INLINE bool sparse() const { return block_k > 0; }

  // The twin of core/masking.py's visible_keys. Neither end ever decreases from one query to the next.
  FAC_INLINE Range visible_keys(const Sequence& sequence, Index query) const {
    const Index diagonal = query + sequence.seqlen_k - sequence.seqlen_q;
    Range keys{0, sequence.seqlen_k};
    if (window_left >= 0) keys.first = std::max(keys.first, diagonal - window_left);
    if (window_right >= 0) keys.end = std::min(keys.end, diagonal + window_right + 1);
    if (attention_chunk > 0) {
      const Index chunk_start = diagonal < 0 ? -attention_chunk : round_down(diagonal, attention_chunk);
      keys = keys.within({chunk_start, chunk_start + attention_chunk});
    }
    return keys;
  }

  // From the first query's first key to the last query's last.
  FAC_INLINE Range visible_keys(const Sequence& sequence, Range queries) const {
    return {visible_keys(sequence, queries.first).first, visible_keys(sequence, queries.end - 1).end};
  }

  void locate(const Sequence& sequence, Range keys, Slot* slots) const;
};

}  // namespace fac
