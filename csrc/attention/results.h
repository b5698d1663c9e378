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

// Adds the sink, normalises, and writes the output and the LSE.
inline void write_row(const Problem& problem, const ScoreRules& rules, Index sequence_index, Index query, Index head,
                      const float* values, float max, float total) {
  const Sequence& sequence = problem.sequences[sequence_index];
  const Index token = sequence.q_start + query;
  float factor = total == 0 ? 0 : rules.dropout.survivor_scale / total;
  if (problem.lse || problem.s_aux) {
    double lse = total == 0 ? -kInfinity : max * double(rules.plain ? rules.scale : 1) + std::log(total);
    const double sink = problem.s_aux ? load_scalar(problem.s_aux, problem.s_aux.at(0, 0, 0, head)) : -kInfinity;
    if (sink != -kInfinity) {
      const double with_sink = std::max(lse, sink) + std::log1p(std::exp(-std::abs(lse - sink)));
      factor *= std::exp(lse - with_sink);
      lse = with_sink;
    }
    if (problem.lse) store(problem.lse.at(0, sequence.q_row, head, token), float(lse));
  }
  if (const Tensor& descale = problem.v_descale)
    factor *= load_scalar(descale, descale.at(0, 0, sequence_index, head / problem.group()));
  store_row(problem.out, problem.out.at(sequence.q_row, token, head), problem.head_dim_v(), values, factor);
}

}  // namespace fac::FAC_ISA
