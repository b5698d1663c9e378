// AVX-512 with the int16 dot product, which does twice the work of an FMA. It is the best that Xeons have, bar AMX.
#pragma once

#include "simd/avx512.h"

namespace fac::FAC_ISA {

namespace avx512_vnni_traits {
using Brought = WordList<Int16Pair>;
using Fused = WordList<float, Int16Pair>;
using Fast = WordList<Int16Pair>;
}  // namespace avx512_vnni_traits

FAC_INLINE Ints multiply_add(Packed<Int16Pair> a, Packed<Int16Pair> b, Ints sum) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a.bits), __m512i(b.bits)));
}

}  // namespace fac::FAC_ISA
