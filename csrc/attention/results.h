// From a row's sums to its output and LSE, directly or through the partial results of a split task.
#pragma once

#include <cmath>

#include "attention/schedule.h"
#include "attention/scores.h"

namespace fac::FAC_ISA {

// A split task leaves each row as its weighted values, in whole vectors, followed by its maximum and total weight.
inline Index partial_floats(const Problem& problem) { return round_up(problem.head_dim_v(), kLanes) + 2; }

inline void write_partial(const Problem& problem, float* partials, Index row, const float* values, float max,
                          float total) {
  const Index floats = partial_floats(problem);
  float* partial = partials + row * floats;
  for (Index c = 0; c < floats - 2; c += kLanes) store(partial + c, load(values + c));
  partial[floats - 2] = max;
  partial[floats - 1] = total;
}

// Writes the rows of one sequence and key head.
class RowWriter {
 public:
  FAC_INLINE RowWriter(const Problem& problem, const ScoreRules& rules, Index sequence, Index head_k)
      : problem_(problem),
        sequence_(problem.sequences[sequence]),
        out_(problem.out, sequence_),
        dtype_(problem.out.dtype),
        channels_(problem.head_dim_v()),
        needs_lse_(problem.lse || problem.s_aux),
        to_score_(rules.plain ? rules.scale : 1),
        scale_(rules.dropout.survivor_scale) {
    if (const Tensor& descale = problem.v_descale) scale_ *= load_scalar(descale, descale.at(0, 0, sequence, head_k));
  }

  // Adds the sink, normalises, and writes the output and the LSE.
  FAC_INLINE void write(Index query, Index head, const float* values, float max, float total) const {
    float factor = total == 0 ? 0 : scale_ / total;
    if (needs_lse_) factor *= write_lse(problem_, sequence_, query, head, max * double(to_score_), total);
    with_float_format(dtype_, [&](auto format) FAC_LAMBDA {
      store_row_as<decltype(format)>(out_.at(query, head), channels_, values, factor);
    });
  }

 private:
  // Returns the share of the weight that the sink leaves to the keys.
  static __attribute__((noinline)) float write_lse(const Problem& problem, const Sequence& sequence, Index query,
                                                   Index head, double max, float total) {
    const double of_keys = total == 0 ? -kInfinity : max + std::log(total);
    const double sink = problem.s_aux ? load_scalar(problem.s_aux, problem.s_aux.at(0, 0, 0, head)) : -kInfinity;
    const double lse =
        sink == -kInfinity ? of_keys : std::max(of_keys, sink) + std::log1p(std::exp(-std::abs(of_keys - sink)));
    if (problem.lse) store(problem.lse.at(0, sequence.q_row, head, sequence.q_start + query), float(lse));
    return sink == -kInfinity ? 1 : std::exp(of_keys - lse);
  }

  const Problem& problem_;
  const Sequence& sequence_;
  const TokenRows out_;
  const Dtype dtype_;
  const Index channels_;
  const bool needs_lse_;
  const float to_score_;
  float scale_;
};

}  // namespace fac::FAC_ISA
