// From a row's sums to its output and LSE, directly or through the partial results of a split task.
#pragma once

#include <cmath>

#include "attention/schedule.h"
#include "attention/scores.h"

namespace fac::FAC_ISA {

// A split task leaves each row as its weighted values, in whole vectors, followed by its maximum and total weight.
inline Index partial_floats(const Problem& problem) { return round_up(problem.head_dim_v(), kLanes) + 2; }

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

inline void merge_parts(const Problem& problem, const Split& split, float* partials) {
  const Task& task = split.task;
  const Index group = problem.group(), floats = partial_floats(problem), out_floats = floats - 2;
  const Index part_stride = task.heads_k.size() * task.queries.size() * group * floats;
  float* row = partials + task.partial * floats;
  for (Index head_k = task.heads_k.first; head_k < task.heads_k.end; ++head_k) {
    const ScoreRules rules(problem, task.sequence, head_k);
    for (Index r = 0; r < task.queries.size() * group; ++r, row += floats) {
      float max = row[out_floats], total = 0;
      for (Index part = 1; part < split.parts; ++part) max = std::max(max, row[part * part_stride + out_floats]);
      for (Index part = 0; part < split.parts; ++part) {
        const float* partial = row + part * part_stride;
        const float weight = std::exp2((partial[out_floats] - max) * rules.to_log2);
        total += weight * partial[out_floats + 1];
        for (Index c = 0; c < out_floats; c += kLanes) {
          store(row + c, load(partial + c) * weight + (part ? load(row + c) : Floats{}));
        }
      }
      write_row(problem, rules, task.sequence, task.queries.first + r / group, head_k * group + r % group, row, max,
                total);
    }
  }
}

}  // namespace fac::FAC_ISA
