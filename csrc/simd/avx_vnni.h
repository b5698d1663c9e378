// AVX2 with the int16 dot product, as on Intel's client processors since Alder Lake.
#pragma once

#include "simd/avx2.h"

namespace fac::FAC_ISA {

namespace avx_vnni_traits {
using Brought = WordList<Int16Pair>;
using Fused = WordList<float, Int16Pair>;
using Fast = WordList<Int16Pair>;
}  // namespace avx_vnni_traits

FAC_INLINE Ints multiply_add(Packed<Int16Pair> a, Packed<Int16Pair> b, Ints sum) {
  return Ints(_mm256_dpwssd_avx_epi32(__m256i(sum), __m256i(a.bits), __m256i(b.bits)));
}

}  // namespace fac::FAC_ISA
