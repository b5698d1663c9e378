// The online softmax of the forward pass, for a block of rows and one tile of keys.
#pragma once

#include "attention/prefetch.h"
#include "attention/schedule.h"
#include "attention/scores.h"
#include "simd/pairs.h"

namespace fac::FAC_ISA {

constexpr Index kLineStride = kMostTileKeys + 16;        // rows a power of two apart would share cache sets
constexpr Index kWeightStep = std::max(2 * kLanes, 16);  // zero weights widen a block's columns to multiples of this

struct ForwardRow : Row {
  void* q;                                       // in the form that the products want
  float* out;                                    // the weighted sum of values so far
  float* total;                                  // one vector, whose lanes add up to the sum of the weights so far
  float max;                                     // the largest score so far; a product if the rules are plain
  enum { kWaiting, kStarted, kFinished } stage;  // only a started row has the fields above
};

struct Block {
  ForwardRow* rows[kBlockRows];
  Index count;
  Range keys;                             // the tile
  Range columns;                          // the part of the tile that these rows see
  float* lines;                           // [row][kLineStride]: products, and then weights
  alignas(64) float rescale[kBlockRows];  // what the earlier tiles' sums shrink by
  Prefetcher ahead;

  float* line(Index i) const { return lines + i * kLineStride; }
  ForwardRow* const* begin() const { return rows; }
  ForwardRow* const* end() const { return rows + count; }
};

// Turns a line into scores, and returns their largest, lane by lane.
FAC_INLINE Floats prepare_line(const ScoreRules& rules, const Row& row, Range keys, Range columns, float* line) {
  if (!rules.plain) {
    Floats unused;
    for (Index j = columns.first; j < columns.end; j += kLanes) {
      store(line + j, rules.score(row, keys.first + j, load(line + j), unused));
    }
  }
  mask(line, columns, columns_seen(row, keys), -kInfinity);
  Floats even = splat(-kInfinity), odd = even;
  for (Index j = columns.first; j < columns.end; j += 2 * kLanes) {
    even = maximum(load(line + j), even);
    odd = maximum(load(line + j + kLanes), odd);
  }
  return maximum(even, odd);
}

// Replaces scores by their weights: floats, or for Word = uint32_t, pairs of bf16 at half the column.
template <class Word, bool Drops, bool Coarse>
FAC_INLINE Floats exponentiate(const ScoreRules& rules, const ForwardRow& row, Index first_key, Range columns,
                               float* line) {
  const Floats max = splat(row.max), to_log2 = splat(rules.to_log2);
  Floats total{};
  const auto step = [&](auto count, Index column) FAC_LAMBDA {
    constexpr int kCount = count();
    Floats weights[kCount];
    set_each(weights, [&](int i) FAC_LAMBDA { return (load(line + column + i * kLanes) - max) * to_log2; });
    exp2_each<Coarse>(weights);
    FAC_UNROLL
    for (int i = 0; i < kCount; i += 2) {
      const Index j = column + i * kLanes;
      Floats first = weights[i], second = weights[i + 1];
      total += first + second;
      if constexpr (Drops) {
        first = rules.dropout.kept(row.dropout_hash, first_key + j) ? first : 0;
        second = rules.dropout.kept(row.dropout_hash, first_key + j + kLanes) ? second : 0;
      }
      if constexpr (std::is_same_v<Word, float>) {
        store(line + j, first);
        store(line + j + kLanes, second);
      } else {
        store(line + j / 2, to_pairs<Word>(first, second));
      }
    }
  };
  Index j = columns.first;
  for (; j + 4 * kLanes <= columns.end; j += 4 * kLanes) step(std::integral_constant<int, 4>(), j);
  for (; j < columns.end; j += 2 * kLanes) step(std::integral_constant<int, 2>(), j);
  return total;
}

template <class Word>
void softmax(const ScoreRules& rules, Block& block) {
  const Range keys = block.keys, columns = widened(block.columns, kWeightStep);
  for (Index first = 0; first < block.count; first += kLanes) {
    // kLanes rows at a time, so that one vector holds all their maxima.
    const Index count = std::min<Index>(kLanes, block.count - first);
    ForwardRow* const* rows = block.rows + first;
    Floats largest[kLanes], before{};
    for (Index i = 0; i < kLanes; ++i) {
      largest[i] = i < count ? prepare_line(rules, *rows[i], keys, columns, block.line(first + i)) : Floats{};
      if (i < count) before = lane_numbers() == int32_t(i) ? splat(rows[i]->max) : before;
    }
    const Floats after =
        maximum(fold_each(largest, [](Floats a, Floats b) FAC_LAMBDA { return maximum(a, b); }), before);
    store(block.rescale + first, exp2((before - after) * rules.to_log2));
    for (Index i = 0; i < count; ++i) {
      ForwardRow& row = *rows[i];
      row.max = after[i];
      float* line = block.line(first + i);
      const Floats total = rules.dropout  ? exponentiate<Word, true, false>(rules, row, keys.first, columns, line)
                           : rules.coarse ? exponentiate<Word, false, true>(rules, row, keys.first, columns, line)
                                          : exponentiate<Word, false, false>(rules, row, keys.first, columns, line);
      store(row.total, load(row.total) * block.rescale[first + i] + total);
    }
  }
}

}  // namespace fac::FAC_ISA
