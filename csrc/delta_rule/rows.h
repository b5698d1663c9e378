// Small row-major matrices of fp32 in a thread's working memory.
#pragma once

#include <algorithm>

#include "runtime/scratch.h"
#include "simd/vec.h"

namespace fac::FAC_ISA {

// Every count of columns is a multiple of kLanes.
struct Rows {
  float* data;
  Index stride;

  // An odd number of cache lines from row to row spreads a column over all the cache's sets.
  static Index stride_for(Index columns) { return (ceil_div(columns, 16) | 1) * 16; }
  static Rows take(Scratch& scratch, Index rows, Index columns) {
    return {scratch.take<float>(rows * stride_for(columns)), stride_for(columns)};
  }

  float* operator[](Index row) const { return data + row * stride; }
  Rows from(Index row, Index column = 0) const { return {data + row * stride + column, stride}; }
};

// `rows` and `columns` are those of x, and both are multiples of kLanes.
inline void transpose_into(Rows out, Rows x, Index rows, Index columns) {
  for (Index row = 0; row < rows; row += kLanes) {
    for (Index column = 0; column < columns; column += kLanes) {
      Floats square[kLanes];
      FAC_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = load(x[row + i] + column);
      transpose(square);
      FAC_UNROLL
      for (int i = 0; i < kLanes; ++i) store(out[column + i] + row, square[i]);
    }
  }
}

inline void copy_into(Rows out, Rows x, Index rows, Index columns) {
  for (Index row = 0; row < rows; ++row) std::copy_n(x[row], columns, out[row]);
}

// out = factor * x
FAC_INLINE void set_scaled(float* out, const float* x, Index count, float factor) {
  for (Index c = 0; c < count; c += kLanes) store(out + c, load(x + c) * factor);
}

// out += factor * x
FAC_INLINE void add_scaled(float* out, const float* x, Index count, float factor = 1) {
  for (Index c = 0; c < count; c += kLanes) store(out + c, load(out + c) + load(x + c) * factor);
}

// The lanes add up to the dot product.
FAC_INLINE Floats dot_lanes(const float* x, const float* y, Index count) {
  Floats sums{};
  for (Index c = 0; c < count; c += kLanes) sums += load(x + c) * load(y + c);
  return sums;
}

FAC_INLINE float dot(const float* x, const float* y, Index count) { return sum_of(dot_lanes(x, y, count)); }

}  // namespace fac::FAC_ISA
