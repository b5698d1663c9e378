// One attention call. The fields are those of Python's Request, which has checked them.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "runtime/tensor.h"

namespace fac {

struct Sequence {
  Index q_row, q_start, seqlen_q, k_row, k_start, seqlen_k;
};

struct Range {
  Index first, end;
  Index size() const { return std::max<Index>(end - first, 0); }
  Range within(Range other) const { return {std::max(first, other.first), std::min(end, other.end)}; }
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

  Index heads_k() const { return k.shape[2]; }
  Index group() const { return q.shape[2] / heads_k(); }
  Index head_dim() const { return q.shape[3]; }
  Index head_dim_v() const { return out.shape[3]; }
  bool sparse() const { return block_k > 0; }

  // The twin of core/masking.py's visible_keys. Neither end ever decreases from one query to the next.
  Range visible_keys(const Sequence& sequence, Index query) const {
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
  Range visible_keys(const Sequence& sequence, Range queries) const {
    return {visible_keys(sequence, queries.first).first, visible_keys(sequence, queries.end - 1).end};
  }

  void locate(const Sequence& sequence, Range keys, Slot* slots) const {
    Index token = sequence.k_start + keys.first;
    if (!block_table) {
      for (Index n = 0; n < keys.size(); ++n) slots[n] = {sequence.k_row, token + n};
      return;
    }
    const Index page_size = k.shape[1];
    Index column = token / page_size;
    token %= page_size;
    for (Index n = 0; n < keys.size(); ++column, token = 0) {
      const Index page = block_table.integer(0, 0, sequence.k_row, column);
      if (page < 0 || page >= k.shape[0]) throw std::invalid_argument("block_table changed during the call");
      while (token < page_size && n < keys.size()) slots[n++] = {page, token++};
    }
  }
};

}  // namespace fac
