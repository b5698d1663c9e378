// The online softmax, for a block of rows and one tile of keys.
#pragma once

#include "attention/prefill/block.h"
#include "simd/pairs.h"

namespace fac::FAC_ISA {

// Zero weights widen a block's columns to whole vectors of Words.
template <class Word>
FAC_INLINE Range weighted_columns(const RowBlock& block) {
  return widened(block.columns, kPerWord<Word> * kLanes);
}

// Hides what lies outside a row's range, and returns its largest scores, lane by lane.
FAC_INLINE Floats prepare_line(const RowBlock& block, Index i, Range columns, bool changed) {
  float* const line = block.line(i);
  if (!changed && block.seen[i].holds(columns)) return load(line + kPeaks);
  mask(line, columns, block.seen[i], -kInfinity);
  Floats even = splat(-kInfinity), odd = even;
  Index j = columns.first;
  for (; j + 4 * kLanes <= columns.end; j += 4 * kLanes) {
    even = maximum(maximum(load(line + j), load(line + j + kLanes)), even);
    odd = maximum(maximum(load(line + j + 2 * kLanes), load(line + j + 3 * kLanes)), odd);
  }
  for (; j < columns.end; j += kLanes) even = maximum(load(line + j), even);
  return maximum(even, odd);
}

// Replaces scores by their weights, and returns their sum, lane by lane. Pairs of bf16 go to half the column.
template <class Word, bool Drops, bool Coarse>
FAC_INLINE Floats exponentiate(const ScoreRules& rules, const RowBlock& block, Index row, Range columns) {
  float* const line = block.line(row);
  const Floats max = splat(block.max[row]), to_log2 = splat(rules.to_log2);
  Floats total{};
  const auto step = [&](auto count, Index column) FAC_LAMBDA {
    constexpr int kCount = count();
    Floats weights[kCount];
    set_each(weights, [&](int i) FAC_LAMBDA { return (load(line + column + i * kLanes) - max) * to_log2; });
    exp2_each<Coarse>(weights);
    FAC_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const Index j = column + i * kLanes;
      total += weights[i];
      if constexpr (Drops) {
        weights[i] = rules.dropout.kept(block.rows[row]->dropout_hash, block.keys.from(j)) ? weights[i] : 0;
      }
      if constexpr (std::is_same_v<Word, Bf16Pair>) {
        if (i % 2) store(line + ((j - kLanes) >> 1), to_pairs<Word>(weights[i - 1], weights[i]));
      } else {
        store(line + j, weights[i]);
      }
    }
  };
  Index j = columns.first;
  if constexpr (kScalesByExponent) {
    for (; j + 8 * kLanes <= columns.end; j += 8 * kLanes) step(Fixed<8>(), j);
  }
  for (; j + 4 * kLanes <= columns.end; j += 4 * kLanes) step(Fixed<4>(), j);
  for (; j < columns.end; j += kPerWord<Word> * kLanes) step(Fixed<kPerWord<Word>>(), j);
  return total;
}

// Updates the block's `max`, and sets its `rescale` and `total`. Integer weights are left as floats, to be rounded.
template <class Word, bool Drops, bool Coarse>
__attribute__((noinline)) void softmax_as(const ScoreRules& rules, RowBlock& block) {
  const Range columns = weighted_columns<Word>(block);
  // kLanes rows at a time, so that one vector holds all their maxima.
  for (Index first = 0; first < block.count; first += kLanes) {
    const Index count = std::min<Index>(kLanes, block.count - first);
    const bool changed = rules.score(block.rows + first, count, block.keys, columns, block.line(first), kLine);
    Floats lanes[kLanes];
    for (Index i = 0; i < kLanes; ++i)
      lanes[i] = i < count ? prepare_line(block, first + i, columns, changed) : Floats{};
    const Floats before = load(block.max + first), after = maximum(fold_each(lanes, kMaximum), before);
    store(block.max + first, after);
    store(block.rescale + first, exp2((before - after) * rules.to_log2));
    for (Index i = 0; i < count; ++i) lanes[i] = exponentiate<Word, Drops, Coarse>(rules, block, first + i, columns);
    store(block.total + first, fold_each(lanes, kAdd));
  }
}

template <class Word>
FAC_INLINE void softmax(const ScoreRules& rules, RowBlock& block) {
  if (rules.dropout) return softmax_as<Word, true, false>(rules, block);
  return rules.coarse ? softmax_as<Word, false, true>(rules, block) : softmax_as<Word, false, false>(rules, block);
}

}  // namespace fac::FAC_ISA
