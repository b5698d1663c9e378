// Stands in for the compiler's header, so that the newer builds compile for an AVX2 processor.
// SIMDe supplies what it has. The rest follows the Intel Intrinsics Guide.
// An intrinsic that is missing here fails to compile, with "target specific option mismatch".
#pragma once

#include_next <immintrin.h>

#undef _mm256_dpwssd_avx_epi32
#define _mm256_dpwssd_avx_epi32(sum, a, b) _mm256_add_epi32(sum, _mm256_madd_epi16(a, b))

#if FAC_BITS == 512 && !defined(FAC_EMULATED_AVX512)
#define FAC_EMULATED_AVX512

#include <simde/x86/avx512/dpbf16.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/min.h>

#include <cstdint>

#include "amx.h"

// These touch no memory of the kernel's, and inlining them would only slow the compiler.
#define FAC_EMULATED static __attribute__((noinline, unused, no_sanitize("address", "undefined")))

namespace emulated {

template <class Whole, class Half>
union Parts {
  Half half[2];
  Whole whole;
};

FAC_EMULATED __m512 max_ps(__m512 a, __m512 b) { return simde_mm512_max_ps(a, b); }
FAC_EMULATED __m512 min_ps(__m512 a, __m512 b) { return simde_mm512_min_ps(a, b); }

// Only as the kernels use them: rounding down.
FAC_EMULATED __m512 reduce_ps(__m512 a, int) {
  for (int i = 0; i < 16; ++i) a[i] = __builtin_isinf(a[i]) ? 0 : a[i] - __builtin_floorf(a[i]);
  return a;
}

FAC_EMULATED __m512 scalef_ps(__m512 a, __m512 n) {
  for (int i = 0; i < 16; ++i)
    a[i] = n[i] != n[i] ? n[i] : __builtin_ldexpf(a[i], n[i] < -999 ? -999 : n[i] > 999 ? 999 : __builtin_floorf(n[i]));
  return a;
}

FAC_EMULATED __m512 dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  return simde_mm512_dpbf16_ps(sum, simde__m512bh(a), simde__m512bh(b));
}

FAC_EMULATED __m512i cvtepi8_epi32(__m128i a) {
  return Parts<__m512i, __m256i>{{_mm256_cvtepi8_epi32(a), _mm256_cvtepi8_epi32(_mm_srli_si128(a, 8))}}.whole;
}

FAC_EMULATED __m512i cvtepi8_epi16(__m256i a) {
  const Parts<__m256i, __m128i> in{.whole = a};
  return Parts<__m512i, __m256i>{{_mm256_cvtepi8_epi16(in.half[0]), _mm256_cvtepi8_epi16(in.half[1])}}.whole;
}

FAC_EMULATED __m512i broadcast_i32x4(__m128i a) {
  return Parts<__m512i, __m256i>{{_mm256_set_m128i(a, a), _mm256_set_m128i(a, a)}}.whole;
}

FAC_EMULATED __m512i madd_epi16(__m512i a, __m512i b) { return simde_mm512_madd_epi16(a, b); }
FAC_EMULATED __m512i dpwssd_epi32(__m512i sum, __m512i a, __m512i b) {
  using Words = uint32_t __attribute__((vector_size(64)));  // the sums wrap
  return __m512i(Words(sum) + Words(madd_epi16(a, b)));
}

FAC_EMULATED __m512i cvtepu16_epi32(__m256i a) {
  const Parts<__m256i, __m128i> in{.whole = a};
  return Parts<__m512i, __m256i>{{_mm256_cvtepu16_epi32(in.half[0]), _mm256_cvtepu16_epi32(in.half[1])}}.whole;
}

FAC_EMULATED __m512 cvtph_ps(__m256i a) {
  const Parts<__m256i, __m128i> in{.whole = a};
  return Parts<__m512, __m256>{{_mm256_cvtph_ps(in.half[0]), _mm256_cvtph_ps(in.half[1])}}.whole;
}

template <int Rounding>
FAC_EMULATED __m256i cvtps_ph(__m512 a) {
  const Parts<__m512, __m256> in{.whole = a};
  return _mm256_set_m128i(_mm256_cvtps_ph(in.half[1], Rounding), _mm256_cvtps_ph(in.half[0], Rounding));
}

// b fills the low half. It rounds to nearest even, denormals become zero, and a NaN becomes quiet.
FAC_EMULATED __m512bh cvtne2ps_pbh(__m512 a, __m512 b) {
  const __m512 both[2] = {b, a};
  uint32_t words[32];
  __builtin_memcpy(words, both, sizeof words);
  union {
    uint16_t lanes[32];
    __m512bh whole;
  } out;
  for (int i = 0; i < 32; ++i) {
    const uint32_t word = words[i], magnitude = word & 0x7fffffff;
    out.lanes[i] = magnitude < 0x00800000   ? word >> 16 & 0x8000
                   : magnitude > 0x7f800000 ? word >> 16 | 0x40
                                            : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  return out.whole;
}

// This one is instrumented. Like the instruction, it faults on an address that is not aligned.
inline void stream_ps(void* address, __m512 a) {
  if (reinterpret_cast<uintptr_t>(address) % 64) __builtin_trap();
  __builtin_memcpy(address, &a, sizeof a);
}

}  // namespace emulated

#define _mm512_max_ps emulated::max_ps
#define _mm512_min_ps emulated::min_ps
#define _mm512_dpbf16_ps emulated::dpbf16_ps
#define _mm512_cvtepi8_epi32 emulated::cvtepi8_epi32
#define _mm512_cvtepi8_epi16 emulated::cvtepi8_epi16
#define _mm512_broadcast_i32x4 emulated::broadcast_i32x4
#define _mm512_madd_epi16 emulated::madd_epi16
#define _mm512_dpwssd_epi32 emulated::dpwssd_epi32
#define _mm512_cvtepu16_epi32 emulated::cvtepu16_epi32
#define _mm512_cvtph_ps emulated::cvtph_ps
#define _mm512_cvtne2ps_pbh emulated::cvtne2ps_pbh
#define _mm512_stream_ps emulated::stream_ps
#define _mm512_scalef_ps emulated::scalef_ps
#undef _mm512_reduce_ps
#define _mm512_reduce_ps emulated::reduce_ps
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(a, rounding) emulated::cvtps_ph<rounding>(a)

#endif
