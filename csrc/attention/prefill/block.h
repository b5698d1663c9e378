// The rows that go through one tile of keys together.
#pragma once

#include "attention/prefill/prefetcher.h"
#include "attention/scores.h"
#include "matmul/matmul.h"

namespace fac::FAC_ISA {

constexpr Index kRowsPerBlock = 48;

// Rows an odd number of cache lines apart spread over all cache sets.
constexpr Index spread_stride(Index words) { return (ceil_div(words, 16) | 1) * 16; }

// The keys of a tile. One panel of their values should be about the size of L1. But the bf16 products are so quick that
// halving what a row spends on each tile besides them gains more than L1 does.
template <class Word>
constexpr Index kTileKeys = std::is_same_v<Word, Bf16Pair>&& kLanes == 16
                                ? kMostTileKeys
                                : std::min<Index>(256, 8192 / kPanel * kPerWord<Word>);

// A row's line holds its products with a tile's keys, and after them the largest of those in each lane.
constexpr Index kPeaks = kMostTileKeys, kLine = spread_stride(kPeaks + kLanes);

// Stores product(n) as the nth vector from `column` on. The comparisons run beside the next products, on other ports.
template <int Count, class Product>
FAC_INLINE void store_products(float* line, Index column, Product product) {
  Floats peaks = load(line + kPeaks);
  FAC_UNROLL
  for (int n = 0; n < Count; ++n) {
    const Floats x = product(n);
    store(line + column + n * kLanes, x);
    peaks = maximum(x, peaks);
  }
  store(line + kPeaks, peaks);
}

struct PrefillRow : Row {
  enum { kWaiting, kStarted, kFinished } stage;  // only a started row has q and out
  float max;                                     // the largest score so far; a product if the rules are plain
  double total;                                  // the sum of the weights so far
  void* q;                                       // in the form that the products want
  float* out;                                    // the weighted sum of values so far
};

struct RowBlock {
  Index count;
  ColumnKeys keys;  // of the tile
  Range columns;    // the part of the tile that any of these rows sees
  float* lines;     // [row][kLine]: products, and then weights
  PrefillRow* rows[kRowsPerBlock];
  Range seen[kRowsPerBlock];
  alignas(64) float max[kRowsPerBlock];
  alignas(64) float rescale[kRowsPerBlock];  // what the earlier tiles' sums shrink by
  alignas(64) float total[kRowsPerBlock];    // of this tile's weights
  Prefetcher ahead;

  FAC_INLINE float* line(Index i) const { return lines + i * kLine; }

  // For `multiply`.
  FAC_INLINE auto prefetching() {
    return [this]() FAC_LAMBDA { ahead.step(); };
  }
};

// Some of a block's rows, by their numbers in it.
struct RowSubset {
  Index count = 0;
  int32_t numbers[kRowsPerBlock];

  FAC_INLINE void add(Index number) { numbers[count++] = number; }
  FAC_INLINE Index operator[](Index i) const { return numbers[i]; }
};

FAC_INLINE void copy_words(const void* from, Index words, void* to) {
  for (Index byte = 0; byte < 4 * words; byte += sizeof(Words)) {
    const Words vector = read<Words>(static_cast<const char*>(from) + byte);
    keep_in_order(vector);  // or the compiler would call memcpy, which takes longer to start than this does to finish
    store(static_cast<char*>(to) + byte, vector);
  }
}

FAC_INLINE void clear_floats(float* to, Index count) {
  for (Index c = 0; c < count; c += kLanes) {
    keep_in_order(Floats{});  // likewise for memset
    store(to + c, Floats{});
  }
}

}  // namespace fac::FAC_ISA
