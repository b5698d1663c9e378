// AVX-512 F, BW, DQ and VL. See baseline.h for what each function does.
#pragma once

#include <immintrin.h>

#include "simd/types.h"

namespace fac::FAC_ISA {

namespace avx512_traits {
using Brought = WordList<float, Int16Pair>;
using Fused = WordList<float>;
using Fast = WordList<>;  // on Skylake, vpmaddwd and its addition share the two ports that FMA has
}  // namespace avx512_traits

constexpr int kRegisters = 32;
constexpr bool kScalesByExponent = true;

FAC_INLINE Floats fraction_of(Floats x) { return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC); }
FAC_INLINE Floats times_exp2(Floats x, Floats n) { return _mm512_scalef_ps(x, n); }

FAC_INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
FAC_INLINE Floats minimum(Floats a, Floats b) { return _mm512_min_ps(a, b); }

template <class Vector>
FAC_INLINE void keep_in_order([[maybe_unused]] Vector x) {
#ifdef __AVX512F__  // the tests also compile this file for a processor without these registers
  asm volatile("" : : "v"(x));
#endif
}

FAC_INLINE Ints multiply_pairs(Packed<Int16Pair> a, Packed<Int16Pair> b) {
  return Ints(_mm512_madd_epi16(__m512i(a.bits), __m512i(b.bits)));
}

FAC_INLINE Words widen(Halves x) { return Words(_mm512_cvtepu16_epi32(__m256i(x))); }

FAC_INLINE Floats load_bfloat16(const char* address) { return Floats(widen(read<Halves>(address)) << 16); }
FAC_INLINE Ints load_int8_as_ints(const char* address) { return Ints(_mm512_cvtepi8_epi32(read<__m128i>(address))); }

FAC_INLINE Halves load_int8_as_halves(const char* address) {
  return Halves(_mm256_cvtepi8_epi16(read<__m128i>(address)));
}

FAC_INLINE Shorts load_int8_as_shorts(const char* address) {
  return Shorts(_mm512_cvtepi8_epi16(read<__m256i>(address)));
}

FAC_INLINE Words load_in_each_quarter(const char* address) {
  return Words(_mm512_broadcast_i32x4(read<__m128i>(address)));
}

FAC_INLINE Floats from_float16(Halves x) { return _mm512_cvtph_ps(__m256i(x)); }
FAC_INLINE Halves to_float16(Floats x) { return Halves(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

FAC_INLINE void store_past_caches(float* address, Floats value) { _mm512_stream_ps(address, value); }
FAC_INLINE void fence_stores() { _mm_sfence(); }

}  // namespace fac::FAC_ISA
