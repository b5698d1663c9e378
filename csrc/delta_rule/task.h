// One thread's share of the gated delta rule, and reading its tokens. Columns of a state never meet, so a task can take
// any.
#pragma once

#include <cmath>

#include "delta_rule/problem.h"
#include "simd/formats.h"

namespace fac::FAC_ISA {

struct DeltaTask {
  const DeltaProblem& problem;
  Index sequence, head, first_column, columns;

  Index row = problem.offsets.empty() ? sequence : 0;
  Index start = problem.offsets.empty() ? 0 : problem.offsets[sequence];
  Index seqlen = problem.seqlen(sequence);
  Index head_k = head / (problem.heads() / problem.k.shape[2]);
  Index head_dim = problem.head_dim();
  Index depth = round_up(head_dim, kLanes), width = round_up(columns, kLanes);  // as loaded, with zeros at the end

  // For q and k, for v and out, and for both states.
  char* key_at(const Tensor& x, Index token) const { return x.at(row, start + token, head_k); }
  char* value_at(const Tensor& x, Index token) const { return x.at(row, start + token, head, first_column); }
  char* state_at(const Tensor& x, Index channel) const { return x.at(sequence, head, channel, first_column); }

  float decay(Index token) const { return std::exp(load_scalar(problem.g, problem.g.at(0, row, start + token, head))); }
  float beta(Index token) const { return load_scalar(problem.beta, problem.beta.at(0, row, start + token, head)); }

  void load_state_row(Index channel, float* out) const {
    if (problem.initial_state)
      return load_row(problem.initial_state, state_at(problem.initial_state, channel), columns, out);
    std::fill_n(out, width, 0.0f);
  }

  void store_state_row(Index channel, const float* values) const {
    store_row(problem.final_state, state_at(problem.final_state, channel), columns, values, 1);
  }

  void normalize(float* query, float* key) const {
    scale_row(query, depth, problem.scale * inverse_norm(query));
    if (problem.l2norm) scale_row(key, depth, inverse_norm(key));
  }

  float inverse_norm(const float* x) const {
    if (!problem.l2norm) return 1;
    Floats squares{};
    for (Index c = 0; c < depth; c += kLanes) squares += load(x + c) * load(x + c);
    return 1 / std::sqrt(sum_of(squares) + 1e-6f);
  }
};

}  // namespace fac::FAC_ISA
