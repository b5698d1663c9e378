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
    if constexpr (!std::is_same_v<decltype(left(0)), Packed<Int16Pair>> || kFused<Int16Pair>) {
      FAC_UNROLL
      for (int h = 0; h < kHeld; ++h) sum(h) = multiply_add(streamed, held[h], sum(h));
    } else {
      // The products go first, or the additions would take the ports that multiply. The sums wrap, as those of the
      // fused instruction do: lanes that the caller ignores may hold anything.
      Sum products[kHeld];
      FAC_UNROLL
      for (int h = 0; h < kHeld; ++h) keep_in_order(products[h] = multiply_pairs(streamed, held[h]));
      FAC_UNROLL
      for (int h = 0; h < kHeld; ++h) keep_in_order(sum(h) = Ints(Words(sum(h)) + Words(products[h])));
    }
  }
}

// With two steps in one body, Clang spills NEON's sums.
constexpr int kUnrolledDepth = kRegisters == 32 && kLanes == 4 ? 1 : 2;

// Takes `rows` in tiles of Rows. In a function of its own, a tile gets all the registers. `right` starts at `column`.
template <int Rows, int Vectors, class Word, class Left, class Right, class Finish, class BeforeTile>
__attribute__((noinline)) void multiply_in_registers(Range rows, Index column, Index depth, const Left& shared_left,
                                                     Right right, const Finish& shared_finish, BeforeTile before_tile) {
  // Copies cannot be aliased by what `finish` stores.
  const Left left = shared_left;
  const Finish finish = shared_finish;
  if (depth < 1) __builtin_unreachable();
  for (Index row = rows.first; row < rows.end; row += Rows) {
    for (int i = 0; i < Rows; i += kTileRows) before_tile();
    Sums<Word> sums[Rows][Vectors];
    FAC_UNROLL
    for (int i = 0; i < Rows; ++i) {
      FAC_UNROLL
      for (int j = 0; j < Vectors; ++j) sums[i][j] = Sums<Word>{};
    }
    _Pragma("GCC unroll kUnrolledDepth") for (Index k = 0; k < depth; ++k) {
      add_outer_product(
          sums, [&](int i) FAC_LAMBDA { return broadcast(left.at(row + i, k)); },
          [&](int j) FAC_LAMBDA { return load(right.at(k, j * kLanes)); });
    }
    FAC_UNROLL
    for (int i = 0; i < Rows; ++i) finish(row + i, column, sums[i]);
  }
}

// The rows of the next tile. The last two tiles share theirs evenly, because a thin one cannot hide latency.
template <int Most>
FAC_INLINE Index next_rows(Index left) {
  return left >= 2 * Most ? Most : left > Most ? (left + 1) / 2 : left;
}

struct RegisterEngine {
  static constexpr Index kRowStep = 1, kDepthStep = 1;
  struct Session {};

  template <class Word, class Left, class Right, class Finish, class BeforeTile>
  static FAC_INLINE void multiply_panel(Index rows, Range columns, Index depth, Left left, Right right,
                                        const Finish& finish, BeforeTile before_tile) {
    with_constant<kTileVectors>(columns.size() / kLanes, [&](auto vectors) FAC_LAMBDA {
      constexpr int kVectors = vectors();
      Index row = 0;
      const auto run = [&](auto tile_rows, Index end) FAC_LAMBDA {
        if (end <= row) return;
        multiply_in_registers<tile_rows(), kVectors, Word>({row, end}, columns.first, depth, left, right, finish,
                                                           before_tile);
        row = end;
      };
      // A narrow panel needs more rows to hide the latency of its sums.
      if constexpr (2 * kVectors <= kTileVectors) run(Fixed<2 * kTileRows>(), round_down(rows, 2 * kTileRows));
      run(Fixed<kTileRows>(), round_down(rows, kTileRows) - (rows % kTileRows ? kTileRows : 0));
      while (row < rows) {
        with_constant<kTileRows>(next_rows<kTileRows>(rows - row),
                                 [&](auto count) FAC_LAMBDA { run(count, row + count()); });
      }
    });
  }
};

}  // namespace fac::FAC_ISA
