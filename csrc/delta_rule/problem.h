// One call of the gated delta rule. Python has checked every shape and offset.
#pragma once

#include <vector>

#include "runtime/tensor.h"

namespace fac {

// Whatever is written is contiguous. The states are optional, and are written in fp32, like dg and dbeta.
struct DeltaProblem {
  Tensor q, k, dq, dk;                  // (batch, tokens, heads_k, head_dim)
  Tensor v, out, dv, dout;              // (batch, tokens, heads, head_dim_v)
  Tensor g, beta, dg, dbeta;            // (1, batch, tokens, heads)
  Tensor initial_state, final_state;    // (sequences, heads, head_dim, head_dim_v)
  Tensor dinitial_state, dfinal_state;  // the same
  std::vector<Index> offsets;           // cu_seqlens; empty if each row of the batch is a sequence
  float scale = 1;
  bool l2norm = false;

  FAC_INLINE Index sequences() const { return offsets.empty() ? q.shape[0] : Index(offsets.size()) - 1; }
  FAC_INLINE Index seqlen(Index sequence) const {
    return offsets.empty() ? q.shape[1] : offsets[sequence + 1] - offsets[sequence];
  }
  FAC_INLINE Index tokens() const {
    return offsets.empty() ? q.shape[0] * q.shape[1] : offsets.back() - offsets.front();
  }
  FAC_INLINE Index heads() const { return v.shape[2]; }
  FAC_INLINE Index heads_k() const { return k.shape[2]; }
  FAC_INLINE Index head_dim() const { return q.shape[3]; }
  FAC_INLINE Index head_dim_v() const { return v.shape[3]; }
};

}  // namespace fac
