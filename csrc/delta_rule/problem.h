// One call of the gated delta rule. Python has checked every shape and offset.
#pragma once

#include <vector>

#include "runtime/tensor.h"

namespace fac {

struct DeltaProblem {
  Tensor q, k;     // (batch, tokens, heads_k, head_dim)
  Tensor v, out;   // (batch, tokens, heads, head_dim_v); out is contiguous
  Tensor g, beta;  // (1, batch, tokens, heads)
  Tensor initial_state,
      final_state;             // (sequences, heads, head_dim, head_dim_v), each optional; the second is contiguous fp32
  std::vector<Index> offsets;  // cu_seqlens; empty if each row of the batch is a sequence
  float scale = 1;
  bool l2norm = false;

  Index sequences() const { return offsets.empty() ? q.shape[0] : Index(offsets.size()) - 1; }
  Index seqlen(Index sequence) const {
    return offsets.empty() ? q.shape[1] : offsets[sequence + 1] - offsets[sequence];
  }
  Index heads() const { return v.shape[2]; }
  Index head_dim() const { return q.shape[3]; }
  Index head_dim_v() const { return v.shape[3]; }
};

}  // namespace fac
