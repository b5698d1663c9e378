// Any processor: 128-bit vectors and no intrinsics. The comments here say what each instruction set's file defines.
#pragma once

#ifdef __AARCH64EL__
#include "simd/neon.h"
#else

#include "simd/types.h"

namespace fac::FAC_ISA {

namespace baseline_traits {
using Brought = WordList<float>;
using Fused = WordList<float>;  // those with a multiply_add; any other has multiply_pairs
using Fast = WordList<>;        // the pairs whose matrix products are faster than those of floats
}  // namespace baseline_traits

constexpr int kRegisters = 16;
constexpr bool kScalesByExponent = false;

// A NaN in b comes through; one in a may or may not.
FAC_INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }
FAC_INLINE Floats minimum(Floats a, Floats b) { return a < b ? a : b; }

// Makes the compiler compute x here. It would rather finish one chain of steps before it begins the next.
template <class Vector>
FAC_INLINE void keep_in_order(Vector) {}

FAC_INLINE Words widen(Halves x) { return __builtin_convertvector(x, Words); }

// kLanes values each.
FAC_INLINE Floats load_bfloat16(const char* address) { return bits_as<Floats>(widen(read<Halves>(address)) << 16); }
FAC_INLINE Ints load_int8_as_ints(const char* address) { return __builtin_convertvector(read<Bytes>(address), Ints); }
FAC_INLINE Halves load_int8_as_halves(const char* address) {
  return __builtin_convertvector(read<Bytes>(address), Halves);
}

// 2 * kLanes values.
FAC_INLINE Shorts load_int8_as_shorts(const char* address) {
  using TwiceBytes = int8_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(read<TwiceBytes>(address), Shorts);
}

// The same kLanes bytes in each quarter of the vector.
FAC_INLINE Words load_in_each_quarter(const char* address) { return read<uint32_t>(address) - Words{}; }

FAC_INLINE Floats from_float16(Halves x) {
  const Ints wide = bits_as<Ints>(widen(x)), magnitude = wide & 0x7fff;
  const Ints normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224 << 23 : 112 << 23);
  const Ints small = bits_as<Ints>(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  return bits_as<Floats>(bits_as<Words>(magnitude < 0x400 ? small : normal) | bits_as<Words>(wide & 0x8000) << 16);
}

FAC_INLINE Halves to_float16(Floats x) {
  const Words bits = bits_as<Words>(x), magnitude = bits & 0x7fffffff;
  // Adding 1/2 makes the hardware round a subnormal to a multiple of 2^-24.
  const Words small = bits_as<Words>(bits_as<Floats>(magnitude) + 0.5f) - (126u << 23);
  const Words normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words finite = magnitude < 113u << 23 ? small : magnitude < 143u << 23 ? normal : 0x7c00;
  return __builtin_convertvector((x == x ? finite : 0x7e00) | (bits >> 16 & 0x8000), Halves);
}

// An ordinary store first reads the line that it overwrites. This needs an aligned address, and a fence afterwards.
FAC_INLINE void store_past_caches(float* address, Floats value) { std::memcpy(address, &value, sizeof value); }
FAC_INLINE void fence_stores() {}

}  // namespace fac::FAC_ISA

#endif
