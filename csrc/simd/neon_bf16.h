// NEON with the bf16 products. On Arm's own cores, BFDOT does twice the work of an fp32 multiply-add and BFMMLA four
// times. On Apple's, both do less than it.
//
// They round their fp32 sums to odd, which errs by at most one unit in the last place, and treat denormals as zero.
#pragma once

#include "simd/neon_dot.h"

namespace fac::FAC_ISA {

namespace neon_bf16_traits {
using Brought = WordList<Bf16Pair>;
using Fused = WordList<float, Int8Quad, Bf16Pair>;
using Fast = WordList<Bf16Pair>;
}  // namespace neon_bf16_traits

template <>
inline constexpr bool kMultipliesBlocks<Bf16Pair> = true;

FAC_INLINE Floats multiply_add(Packed<Bf16Pair> a, Packed<Bf16Pair> b, Floats sum) {
  return vbfdotq_f32(sum, vreinterpretq_bf16_u32(a.bits), vreinterpretq_bf16_u32(b.bits));
}

// `rows` holds two words of one row and then two of the next, and `columns` likewise. The sums are a 2 x 2 block, row
// by row. Each gets the same bits as from two calls of multiply_add.
FAC_INLINE Floats multiply_add_block(Packed<Bf16Pair> rows, Packed<Bf16Pair> columns, Floats sums) {
  return vbfmmlaq_f32(sums, vreinterpretq_bf16_u32(rows.bits), vreinterpretq_bf16_u32(columns.bits));
}

// See to_pairs.
FAC_INLINE Packed<Bf16Pair> round_to(Bf16Pair, Floats first, Floats second) {
  return {vreinterpretq_u32_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(first), second))};
}

}  // namespace fac::FAC_ISA
