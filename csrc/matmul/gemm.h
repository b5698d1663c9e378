// The one matrix product: C[i][lanes] += A[i][k] * B[k][lanes], with A broadcast and the sums in registers.
// Operands are callables, so rows can be gathered, transposed or converted as they are read.
#pragma once

#include <algorithm>

#include "simd/vec.h"

namespace fac::FAC_ISA {

// The register tile: its sums, one row of B and one broadcast must fit. SSE has no fused multiply-add and needs a
// spare.
constexpr int kTileVectors = kRegisters == 32 ? 4 : 2;
constexpr int kTileRows = kRegisters == 16 && kLanes == 4 ? 4 : 6;
constexpr int kPanel = kTileVectors * kLanes;  // columns

// sums[i][j] += left(i) * right(j). The shorter side stays in registers while the other streams past.
template <class Sum, int Rows, int Columns, class Left, class Right>
FAC_INLINE void add_outer_product(Sum (&sums)[Rows][Columns], Left left, Right right) {
  constexpr bool kHoldsLeft = Rows < Columns;
  constexpr int kHeld = std::min(Rows, Columns), kStreamed = std::max(Rows, Columns);
  decltype(left(0)) held[kHeld];
  FAC_UNROLL
  for (int h = 0; h < kHeld; ++h) held[h] = kHoldsLeft ? left(h) : right(h);
  FAC_UNROLL
  for (int s = 0; s < kStreamed; ++s) {
    const auto streamed = kHoldsLeft ? right(s) : left(s);
    const auto sum = [&](int h) FAC_LAMBDA -> Sum& { return kHoldsLeft ? sums[h][s] : sums[s][h]; };
    if constexpr (kFuses<Sum>) {
      FAC_UNROLL
      for (int h = 0; h < kHeld; ++h) sum(h) = multiply_add(streamed, held[h], sum(h));
    } else {
      // The products go first, or the additions would take the ports that multiply.
      Sum products[kHeld];
      FAC_UNROLL
      for (int h = 0; h < kHeld; ++h) keep_in_order(products[h] = multiply_pairs(streamed, held[h]));
      FAC_UNROLL
      for (int h = 0; h < kHeld; ++h) keep_in_order(sum(h) += products[h]);
    }
  }
}

// a(i, k) is a float or a word of two 16-bit values, and b(k, j) the vector of them at column j.
// start(i, j) gives the first value of a sum, and finish(i, j, sum) takes the last.
template <int Rows, int Vectors, class A, class B, class Start, class Finish>
FAC_INLINE void accumulate(Index row, Index column, Index depth, A a, B b, Start start, Finish finish) {
  decltype(start(0, 0)) sums[Rows][Vectors];
  FAC_UNROLL
  for (int i = 0; i < Rows; ++i) {
    FAC_UNROLL
    for (int j = 0; j < Vectors; ++j) sums[i][j] = start(row + i, column + j * kLanes);
  }
  if (depth < 1) __builtin_unreachable();
  _Pragma("GCC unroll 4") for (Index k = 0; k < depth; ++k) {
    add_outer_product(
        sums, [&](int i) FAC_LAMBDA { return splat(a(row + i, k)); },
        [&](int j) FAC_LAMBDA { return b(k, column + j * kLanes); });
  }
  FAC_UNROLL
  for (int i = 0; i < Rows; ++i) {
    FAC_UNROLL
    for (int j = 0; j < Vectors; ++j) finish(row + i, column + j * kLanes, sums[i][j]);
  }
}

// On its own, a tile gets all the registers.
template <int Rows, int Vectors, class... Callables>
__attribute__((noinline)) void multiply_tile(Index row, Index column, Index depth, Callables... callables) {
  accumulate<Rows, Vectors>(row, column, depth, callables...);
}

// The rows of the next tile. The last two tiles share theirs evenly, because a thin one cannot hide latency.
template <int Most>
FAC_INLINE Index next_rows(Index left) {
  return left >= 2 * Most ? Most : left > Most ? (left + 1) / 2 : left;
}

// The product for columns [first, end), both multiples of kLanes, and depth >= 1.
// panel(j) returns the callable b for the panel that holds column j. before_tile() is for prefetching.
template <class A, class Panel, class Start, class Finish, class BeforeTile = void (*)()>
FAC_INLINE void multiply(
    Index rows, Index first, Index end, Index depth, A a, Panel panel, Start start, Finish finish,
    BeforeTile before_tile = [] {}) {
  for (Index column = first, stop; column < end; column = stop) {
    stop = std::min(end, round_down(column, kPanel) + kPanel);
    const auto b = panel(column);
    with_constant<kTileVectors>((stop - column) / kLanes, [&](auto vectors) FAC_LAMBDA {
      for (Index row = 0, count; row < rows; row += count) {
        count = next_rows<kTileRows>(rows - row);
        before_tile();
        with_constant<kTileRows>(count, [&](auto tile_rows) FAC_LAMBDA {
          multiply_tile<tile_rows(), decltype(vectors)::value>(row, column, depth, a, b, start, finish);
        });
      }
    });
  }
}

constexpr auto kFromZero = [](Index, Index) FAC_LAMBDA { return Floats{}; };

// A right-hand operand in the order that `multiply` reads it: [panel][depth][kPanel].
template <class Word>
struct Panels {
  Word* data;
  Index depth;

  // One cache line between panels keeps a row's pieces out of each other's cache sets.
  static Index words(Index depth, Index columns) { return ceil_div(columns, kPanel) * (depth * kPanel + 16); }
  Word* at(Index k, Index column) const {
    return data + words(depth, round_down(column, kPanel)) + k * kPanel + column % kPanel;
  }

  // For `multiply`, from row `first` on.
  auto from(Index first) const {
    return [*this, first](Index column) FAC_LAMBDA {
      const Word* base = at(first, column);
      return [base, column](Index k, Index j) FAC_LAMBDA { return load(base + k * kPanel + (j - column)); };
    };
  }

  void set_row(Index k, const Word* row, Index columns) const {
    for (Index j = 0; j < columns; j += kLanes) store(at(k, j), load(row + j));
  }

  // Sets kLanes columns from as many rows, `stride` words apart. The depth is a multiple of kLanes.
  void set_columns(Index column, const Word* rows, Index stride) const {
    Word* out = at(0, column);
    for (Index k = 0; k < depth; k += kLanes) {
      Floats square[kLanes];
      FAC_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = read<Floats>(rows + i * stride + k);
      transpose(square);
      FAC_UNROLL
      for (int i = 0; i < kLanes; ++i) store(out + (k + i) * kPanel, square[i]);
    }
  }
};

}  // namespace fac::FAC_ISA
