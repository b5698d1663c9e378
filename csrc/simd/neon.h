// NEON, which every 64-bit Arm processor has, so this is the baseline there. See baseline.h for what each function
// does.
#pragma once

#include <arm_neon.h>

#include "simd/types.h"

namespace fac::FAC_ISA {

namespace baseline_traits {
using Brought = WordList<float>;
using Fused = WordList<float>;
using Fast = WordList<>;  // an int16 multiply-add does no more work than one in fp32
}  // namespace baseline_traits

constexpr int kRegisters = 32;
constexpr bool kScalesByExponent = false;

FAC_INLINE Floats maximum(Floats a, Floats b) { return vmaxq_f32(a, b); }
FAC_INLINE Floats minimum(Floats a, Floats b) { return vminq_f32(a, b); }

template <class Vector>
FAC_INLINE void keep_in_order(Vector x) {
  asm volatile("" : : "w"(x));
}

// A multiply-add can take its factor from one lane. Unless the value is seen to be loaded alone, the compiler may copy
// it to all lanes as it loads, which on Neoverse cores takes the place of a multiply-add.
FAC_INLINE Floats broadcast(const float* address) {
  float value = *address;
  asm("" : "+w"(value));
  return vdupq_n_f32(value);
}

FAC_INLINE Words widen(Halves x) { return vmovl_u16(x); }

// On Neoverse cores, every vector pipeline can interleave, but only half of them can shift.
FAC_INLINE Floats load_bfloat16(const char* address) {
  return Floats(vzip1q_u16(uint16x8_t{}, vcombine_u16(read<Halves>(address), Halves{})));
}

FAC_INLINE Halves load_int8_as_halves(const char* address) {
  return Halves(vget_low_s16(vmovl_s8(int8x8_t(float32x2_t{read<float>(address)}))));
}

FAC_INLINE Ints load_int8_as_ints(const char* address) { return vmovl_s16(int16x4_t(load_int8_as_halves(address))); }
FAC_INLINE Shorts load_int8_as_shorts(const char* address) { return vmovl_s8(read<int8x8_t>(address)); }
FAC_INLINE Words load_in_each_quarter(const char* address) { return vdupq_n_u32(read<uint32_t>(address)); }

// These keep fp16's denormals even while those of fp32 are flushed to zero.
FAC_INLINE Floats from_float16(Halves x) { return vcvt_f32_f16(float16x4_t(x)); }
FAC_INLINE Halves to_float16(Floats x) { return Halves(vcvt_f16_f32(x)); }

// Arm's cores notice a run of stores that fills whole lines, and then skip reading them.
FAC_INLINE void store_past_caches(float* address, Floats value) { vst1q_f32(address, value); }
FAC_INLINE void fence_stores() {}

}  // namespace fac::FAC_ISA
