// The matrix product in vector registers: an element of the left operand is broadcast against a row of the right.
#pragma once

#include <algorithm>

#include "matmul/operands.h"

namespace fac::FAC_ISA {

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
    if constexpr (!std::is_same_v<Sum, Ints> || kFused<Int16Pair>) {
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

// On its own, a tile gets all the registers. Both operands start at the tile.
template <int Rows, int Vectors, class Word, class Left, class Right, class Finish>
__attribute__((noinline)) void multiply_in_registers(Index row, Index column, Index depth, Left left, Right right,
                                                     const Finish& shared_finish) {
  Sums<Word> sums[Rows][Vectors];
  FAC_UNROLL
  for (int i = 0; i < Rows; ++i) {
    FAC_UNROLL
    for (int j = 0; j < Vectors; ++j) sums[i][j] = Sums<Word>{};
  }
  if (depth < 1) __builtin_unreachable();
  _Pragma("GCC unroll 2") for (Index k = 0; k < depth; ++k) {
    add_outer_product(
        sums, [&](int i) FAC_LAMBDA { return splat(*left.at(i, k)); },
        [&](int j) FAC_LAMBDA { return load(right.at(k, j * kLanes)); });
  }
  const Finish finish = shared_finish;  // a copy cannot be aliased by what it stores
  FAC_UNROLL
  for (int i = 0; i < Rows; ++i) {
    FAC_UNROLL
    for (int j = 0; j < Vectors; ++j) finish(row + i, column + j * kLanes, sums[i][j]);
  }
}

// The rows of the next tile. The last two tiles share theirs evenly, because a thin one cannot hide latency.
template <int Most>
FAC_INLINE Index next_rows(Index left) {
  return left >= 2 * Most ? Most : left > Most ? (left + 1) / 2 : left;
}

struct RegisterEngine {
  static constexpr Index kRowStep = 1, kDepthStep = 1;

  template <class Word, class Left, class Right, class Finish, class BeforeTile>
  static FAC_INLINE void multiply_panel(Index rows, Range columns, Index depth, Left left, Right right,
                                        const Finish& finish, BeforeTile before_tile) {
    with_constant<kTileVectors>(columns.size() / kLanes, [&](auto vectors) FAC_LAMBDA {
      for (Index row = 0, count; row < rows; row += count) {
        count = next_rows<kTileRows>(rows - row);
        before_tile();
        with_constant<kTileRows>(count, [&](auto tile_rows) FAC_LAMBDA {
          multiply_in_registers<tile_rows(), decltype(vectors)::value, Word>(row, columns.first, depth,
                                                                             left.from(row, 0), right, finish);
        });
      }
    });
  }
};

}  // namespace fac::FAC_ISA
