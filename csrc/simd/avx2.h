// AVX2 with FMA and F16C. See baseline.h for what each function does.
#pragma once

#include <immintrin.h>

#include "simd/types.h"

namespace fac::FAC_ISA {

namespace avx2_traits {
using Brought = WordList<float, Int16Pair>;
using Fused = WordList<float>;
using Fast = WordList<Int16Pair>;  // the addition that follows vpmaddwd has ports of its own
}  // namespace avx2_traits

constexpr int kRegisters = 16;
constexpr bool kScalesByExponent = false;

FAC_INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
FAC_INLINE Floats minimum(Floats a, Floats b) { return _mm256_min_ps(a, b); }

template <class Vector>
FAC_INLINE void keep_in_order(Vector x) {
  asm volatile("" : : "v"(x));
}

FAC_INLINE Ints multiply_pairs(Packed<Int16Pair> a, Packed<Int16Pair> b) {
  return Ints(_mm256_madd_epi16(__m256i(a.bits), __m256i(b.bits)));
}

FAC_INLINE Words widen(Halves x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))); }

// The load duplicates for free, which leaves one shuffle in place of a widening and a shift.
FAC_INLINE Floats load_bfloat16(const char* address) {
  const Ints order = ints_from([](int lane) { return 0x01008080 + lane * 0x02020000; });
  return Floats(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(address)), __m256i(order)));
}

FAC_INLINE Ints load_int8_as_ints(const char* address) {
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(address))));
}

FAC_INLINE Halves load_int8_as_halves(const char* address) {
  return Halves(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(read<int64_t>(address))));
}

FAC_INLINE Shorts load_int8_as_shorts(const char* address) {
  return Shorts(_mm256_cvtepi8_epi16(read<__m128i>(address)));
}

FAC_INLINE Words load_in_each_quarter(const char* address) { return Words(_mm256_set1_epi64x(read<int64_t>(address))); }

FAC_INLINE Floats from_float16(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }
FAC_INLINE Halves to_float16(Floats x) { return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

FAC_INLINE void store_past_caches(float* address, Floats value) { _mm256_stream_ps(address, value); }
FAC_INLINE void fence_stores() { _mm_sfence(); }

}  // namespace fac::FAC_ISA
