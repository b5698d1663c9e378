// One value head of one sequence, and where its tokens lie. Columns of a state never meet, so a task can take any.
#pragma once

#include <cmath>

#include "delta_rule/problem.h"
#include "delta_rule/products.h"
#include "simd/formats.h"

namespace fac::FAC_ISA {

// The columns in each of about `wanted` slices of a state. Every slice repeats the work on the keys.
inline Index slice_width(const DeltaProblem& problem, Index wanted) {
  return round_up(ceil_div(problem.head_dim_v(), std::max<Index>(wanted, 1)), kPanel);
}

struct DeltaTask {
  const DeltaProblem& problem;
  Index sequence, head, first_column = 0, most_columns = problem.head_dim_v();

  Index row = problem.offsets.empty() ? sequence : 0;
  Index start = problem.offsets.empty() ? 0 : problem.offsets[sequence];
  Index seqlen = problem.seqlen(sequence);
  Index head_k = head / (problem.heads() / problem.heads_k());
  Index head_dim = problem.head_dim(), columns = std::min(most_columns, problem.head_dim_v() - first_column);
  Index depth = round_up(head_dim, kLanes), width = round_up(columns, kLanes);  // as loaded, with zeros at the end

  // For tensors in the shape of k, of v, of g and of a state.
  char* key_at(const Tensor& x, Index token) const { return x.at(row, start + token, head_k); }
  char* value_at(const Tensor& x, Index token) const { return x.at(row, start + token, head, first_column); }
  char* gate_at(const Tensor& x, Index token) const { return x.at(0, row, start + token, head); }
  char* state_at(const Tensor& x, Index channel) const { return x.at(sequence, head, channel, first_column); }

  float decay(Index token) const { return std::exp(load_scalar(problem.g, gate_at(problem.g, token))); }
  float beta(Index token) const { return load_scalar(problem.beta, gate_at(problem.beta, token)); }

  // Fills `rows` rows. Those past head_dim are zero, and so is an absent state.
  void load_state(const Tensor& x, Rows state, Index rows) const {
    for (Index c = 0; c < rows; ++c) {
      if (x && c < head_dim) {
        load_row(x, state_at(x, c), columns, state[c]);
      } else {
        std::fill_n(state[c], width, 0.0f);
      }
    }
  }

  void store_state(const Tensor& x, Rows state) const {
    for (Index c = 0; x && c < head_dim; ++c) store_row(x, state_at(x, c), columns, state[c], 1);
  }

  // Applies l2norm to a loaded query or key, and returns the factor.
  float normalize(float* x) const {
    if (!problem.l2norm) return 1;
    const float inverse_norm = 1 / std::sqrt(dot(x, x, depth) + 1e-6f);
    scale_row(x, depth, inverse_norm);
    return inverse_norm;
  }
};

}  // namespace fac::FAC_ISA
