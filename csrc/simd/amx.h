// AVX-512 VNNI with AMX, whose tile registers multiply bf16 matrices. The slow bf16 dot product of these Xeons is
// unused.
#pragma once

#include "simd/avx512_bf16.h"

namespace fac::FAC_ISA {

namespace amx_traits {
using Brought = WordList<>;
using Fused = WordList<float, Int16Pair>;
using Fast = WordList<Int16Pair>;
}  // namespace amx_traits

template <>
inline constexpr bool kTiled<Bf16Pair> = true;

// Eight registers of 16 rows by 16 words, for as long as this object lives. Other libraries give them other shapes.
struct TileRegisters {
  TileRegisters() {
    struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } shapes;
    publish(&shapes);
    _tile_loadconfig(&shapes);
  }
  ~TileRegisters() { _tile_release(); }
  TileRegisters(const TileRegisters&) = delete;

  // sums = left @ right, for one or two tiles each way. The strides count words, and the depth is a multiple of 16.
  // The macros of early GCC 11 cast an address without parentheses of their own.
  template <int Down, int Across>
  static FAC_INLINE void multiply(Index depth, const Bf16Pair* left, Index left_stride, const Bf16Pair* right,
                                  Index right_stride, float* sums, Index sums_stride) {
    publish(left), publish(right);
    _tile_zero(0);
    if (Across == 2) _tile_zero(1);
    if (Down == 2) _tile_zero(2);
    if (Down == 2 && Across == 2) _tile_zero(3);
    for (Index k = 0; k < depth; k += 16, left += 16, right += 16 * right_stride) {
      _tile_loadd(4, left, 4 * left_stride);
      _tile_loadd(6, right, 4 * right_stride);
      _tile_dpbf16ps(0, 4, 6);
      if (Across == 2) _tile_loadd(7, (right + 16), 4 * right_stride);
      if (Across == 2) _tile_dpbf16ps(1, 4, 7);
      if (Down == 2) _tile_loadd(5, (left + 16 * left_stride), 4 * left_stride);
      if (Down == 2) _tile_dpbf16ps(2, 5, 6);
      if (Down == 2 && Across == 2) _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, sums, 4 * sums_stride);
    if (Across == 2) _tile_stored(1, (sums + 16), 4 * sums_stride);
    if (Down == 2) _tile_stored(2, (sums + 16 * sums_stride), 4 * sums_stride);
    if (Down == 2 && Across == 2) _tile_stored(3, (sums + 16 * sums_stride + 16), 4 * sums_stride);
    publish(sums);
  }

 private:
  // GCC's intrinsics do not tell it which memory they touch.
  static FAC_INLINE void publish(const void* memory) { asm volatile("" : : "r"(memory) : "memory"); }
};

}  // namespace fac::FAC_ISA
