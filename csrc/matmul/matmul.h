// The matrix product. The kernels call `multiply`, and the build and the Word decide which instructions run.
#pragma once

#include "matmul/blocks.h"
#include "matmul/registers.h"
#include "matmul/tiles.h"

namespace fac::FAC_ISA {

// An engine multiplies one panel. It may read the left operand's rows up to a multiple of its kRowStep, and needs a
// depth that is a multiple of its kDepthStep. A thread must hold a Session while it multiplies.
template <class Word>
using Engine = std::conditional_t<kTiled<Word>, TileEngine<TileRegisters>,
                                  std::conditional_t<kMultipliesBlocks<Word>, BlockEngine, RegisterEngine>>;

// Calls finish(i, j, sums) for each i below `rows` and each panel of `columns`. `sums` is an array of vectors, whose
// lane n is the sum over k below `depth` of left[i][k] * right[k][j + n]. For pairs, * is their dot product.
//
// `left` is a Matrix, and `right` is Panels or a Matrix by rows. Both ends of `columns` are multiples of kLanes, and
// `depth` is at least 1. A sum starts at zero and goes in the order of k, so no other row or column changes its bits.
// before_tile() is called every few hundred cycles, for prefetching.
template <class Word, class RowStride, class DepthStride, class Right, class Finish, class BeforeTile = void (*)()>
FAC_INLINE void multiply_panels(
    Index rows, Range columns, Index depth, Matrix<Word, RowStride, DepthStride> left, Right right, Finish finish,
    BeforeTile before_tile = [] {}) {
  for (Index first = columns.first, end; first < columns.end; first = end) {
    end = std::min(columns.end, round_down(first, kPanel) + kPanel);
    Engine<Word>::template multiply_panel<Word>(rows, {first, end}, depth, left, right.from(0, first), finish,
                                                before_tile);
  }
}

// Makes a `finish` from one that takes a single vector.
template <class Finish>
FAC_INLINE auto each_vector(Finish finish) {
  return [finish](Index i, Index j, const auto& sums) FAC_LAMBDA {
    FAC_UNROLL
    for (Index n = 0; n < Index(sizeof sums / sizeof *sums); ++n) finish(i, j + n * kLanes, sums[n]);
  };
}

template <class Left, class Right, class Finish, class... BeforeTile>
FAC_INLINE void multiply(Index rows, Range columns, Index depth, Left left, Right right, Finish finish,
                         BeforeTile... before_tile) {
  multiply_panels(rows, columns, depth, left, right, each_vector(finish), before_tile...);
}

}  // namespace fac::FAC_ISA
