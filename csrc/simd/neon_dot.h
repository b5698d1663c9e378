// NEON with the int8 dot product. It multiplies a quantised cache as it is stored, without converting it to fp32.
#pragma once

#include "simd/neon.h"

namespace fac::FAC_ISA {

namespace neon_dot_traits {
using Brought = WordList<Int8Quad>;
using Fused = WordList<float, Int8Quad>;
using Fast = WordList<>;  // prefill needs 16 bits on both sides, which would take four of these products
}  // namespace neon_dot_traits

FAC_INLINE Ints multiply_add(Packed<Int8Quad> a, Packed<Int8Quad> b, Ints sum) {
  return vdotq_s32(sum, int8x16_t(a.bits), int8x16_t(b.bits));
}

// The same with one word of b in every lane.
template <Index Lane>
FAC_INLINE Ints multiply_add(Packed<Int8Quad> a, Packed<Int8Quad> b, Fixed<Lane>, Ints sum) {
  return vdotq_laneq_s32(sum, int8x16_t(a.bits), int8x16_t(b.bits), Lane);
}

}  // namespace fac::FAC_ISA
