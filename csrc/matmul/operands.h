// The operands of a matrix product. Each is a base address and strides, counted in Words.
#pragma once

#include "simd/vec.h"

namespace fac::FAC_ISA {

// The register tile: its sums, one row of the right operand and one broadcast must fit. SSE has no fused multiply-add
// and needs a spare.
constexpr int kTileVectors = kRegisters == 32 ? 4 : 2;
constexpr int kTileRows = kRegisters == 16 && kLanes == 4 ? 4 : 6;
constexpr int kPanel = kTileVectors * kLanes;  // columns

// A stride is an Index, or Fixed if the compiler can know it.
template <class Word, class RowStride, class ColumnStride>
struct Matrix {
  const Word* base;
  RowStride row_stride;
  ColumnStride column_stride;

  FAC_INLINE const Word* at(Index row, Index column) const { return base + row * row_stride + column * column_stride; }
  FAC_INLINE Matrix from(Index row, Index column) const { return {at(row, column), row_stride, column_stride}; }
};

// Each row is contiguous.
template <class Word, class Stride>
FAC_INLINE Matrix<Word, Stride, Fixed<1>> by_rows(const Word* base, Stride stride) {
  return {base, stride, {}};
}

// Each column is contiguous. Only a left operand can be.
template <class Word, class Stride>
FAC_INLINE Matrix<Word, Fixed<1>, Stride> by_columns(const Word* base, Stride stride) {
  return {base, {}, stride};
}

// A right operand in the order in which it is read: [panel][depth][kPanel].
template <class Word>
struct Panels {
  Word* data;
  Index depth;

  // One cache line between panels keeps a row's pieces out of each other's cache sets.
  static Index words(Index depth, Index columns) { return ceil_div(columns, kPanel) * (depth * kPanel + 16); }

  FAC_INLINE Word* at(Index k, Index column) const {
    return data + std::size_t(column) / kPanel * (depth * kPanel + 16) + k * kPanel + std::size_t(column) % kPanel;
  }

  // The rows from k on.
  FAC_INLINE Panels below(Index k) const { return {data + k * kPanel, depth}; }

  // As far as the end of this column's panel.
  FAC_INLINE auto from(Index k, Index column) const { return by_rows(at(k, column), Fixed<kPanel>()); }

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
