// AVX-512 with the bf16 dot product. That does twice the work of an FMA on AMD's processors, but half on Intel's.
#pragma once

#include "simd/avx512_vnni.h"

namespace fac::FAC_ISA {

namespace avx512_bf16_traits {
using Brought = WordList<Bf16Pair>;
using Fused = WordList<float, Int16Pair, Bf16Pair>;
using Fast = WordList<Int16Pair, Bf16Pair>;
}  // namespace avx512_bf16_traits

FAC_INLINE Floats multiply_add(Packed<Bf16Pair> a, Packed<Bf16Pair> b, Floats sum) {
  return _mm512_dpbf16_ps(sum, __m512bh(a.bits), __m512bh(b.bits));
}

// See to_pairs.
FAC_INLINE Packed<Bf16Pair> round_to(Bf16Pair, Floats first, Floats second) {
  return {Words(_mm512_cvtne2ps_pbh(second, first))};
}

}  // namespace fac::FAC_ISA
