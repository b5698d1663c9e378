// The one matrix product: C[i][lanes] += A[i][k] * B[k][lanes], with A broadcast and the sums in registers.
// Operands are callables, so rows can be gathered, transposed or converted as they are read.
#pragma once

#include <algorithm>

#include "matmul/matmul.h"

namespace fac::FAC_ISA {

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

}  // namespace fac::FAC_ISA
