// Vectors in the compiler's portable types. Intrinsics appear only where those give poor code.
// FAC_BITS is 512 for AVX-512, 256 for AVX2 and 128 for the baseline. FAC_BF16_DOT adds the bf16 dot product,
// and VNNI, which every processor with it has.
#pragma once

#include <type_traits>
#include <utility>

#include "runtime/tensor.h"

#if FAC_BITS > 128
#include <immintrin.h>
#endif

#define FAC_INLINE inline __attribute__((always_inline))
#define FAC_LAMBDA __attribute__((always_inline))
#define FAC_UNROLL _Pragma("GCC unroll 16")

namespace fac::FAC_ISA {

constexpr int kLanes = FAC_BITS / 32;
#if FAC_BITS == 512 || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(FAC_BITS / 8)));
using Ints = int32_t __attribute__((vector_size(FAC_BITS / 8)));
using Words = uint32_t __attribute__((vector_size(FAC_BITS / 8)));

template <class To, class From>
FAC_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  return read<To>(&from);
}

FAC_INLINE Floats load(const float* address) { return read<Floats>(address); }
FAC_INLINE Words load(const uint32_t* address) { return read<Words>(address); }
FAC_INLINE Ints load(const int32_t* address) { return read<Ints>(address); }

template <class Vector>
FAC_INLINE void store(void* address, Vector value) {
  std::memcpy(address, &value, sizeof value);
}

FAC_INLINE Floats splat(float value) { return value - Floats{}; }
FAC_INLINE Words splat(uint32_t value) { return value - Words{}; }
FAC_INLINE Ints splat(int32_t value) { return value - Ints{}; }
FAC_INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }

template <class Pick, std::size_t... Lane>
FAC_INLINE Ints ints_from(Pick pick, std::index_sequence<Lane...>) {
  return Ints{pick(Lane)...};
}

// {pick(0), pick(1), ...}
template <class Pick>
FAC_INLINE Ints ints_from(Pick pick) {
  return ints_from(pick, std::make_index_sequence<kLanes>());
}

FAC_INLINE Ints lane_numbers() {
  return ints_from([](int lane) { return lane; });
}

// A NaN in b comes through; one in a does not.
FAC_INLINE Floats maximum(Floats a, Floats b) {
#if FAC_BITS == 512
  return _mm512_max_ps(a, b);
#elif FAC_BITS == 256
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

FAC_INLINE Floats minimum(Floats a, Floats b) {
#if FAC_BITS == 512
  return _mm512_min_ps(a, b);
#elif FAC_BITS == 256
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}

// Makes the compiler compute x here. It would rather finish one chain of steps before it begins the next.
template <class Vector>
FAC_INLINE void keep_in_order([[maybe_unused]] Vector x) {
#if FAC_BITS == 256 || defined(__AVX512F__)
  asm volatile("" : : "v"(x));
#endif
}

FAC_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }

#ifdef FAC_BF16_DOT
// Each word holds two bf16 values.
FAC_INLINE Floats multiply_add(Words a, Words b, Floats sum) {
  return _mm512_dpbf16_ps(sum, bits_as<__m512bh>(a), bits_as<__m512bh>(b));
}

// Each word holds two int16 values.
FAC_INLINE Ints multiply_add(Ints a, Ints b, Ints sum) {
  return bits_as<Ints>(_mm512_dpwssd_epi32(bits_as<__m512i>(sum), bits_as<__m512i>(a), bits_as<__m512i>(b)));
}

// Whether multiply_add can give this sum. If not, there is multiply_pairs.
template <class Sum>
constexpr bool kFuses = true;
#else
template <class Sum>
constexpr bool kFuses = !std::is_same_v<Sum, Ints>;
#endif

#if FAC_BITS > 128
// Each word holds two int16 values, whose products are added.
FAC_INLINE Ints multiply_pairs(Ints a, Ints b) {
#if FAC_BITS == 512
  return bits_as<Ints>(_mm512_madd_epi16(bits_as<__m512i>(a), bits_as<__m512i>(b)));
#else
  return bits_as<Ints>(_mm256_madd_epi16(bits_as<__m256i>(a), bits_as<__m256i>(b)));
#endif
}
#endif

template <int (*Source)(int), class Vector, std::size_t... Lane>
FAC_INLINE Vector shuffle(Vector a, Vector b, std::index_sequence<Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Source(Lane)...);
#else
  return __builtin_shuffle(a, b, decltype(a == b){std::integral_constant<int, Source(Lane)>::value...});
#endif
}

// Lane i of the result is lane Source(i) of a followed by b.
template <int (*Source)(int), class Vector>
FAC_INLINE Vector shuffle(Vector a, Vector b) {
  return shuffle<Source>(a, b, std::make_index_sequence<sizeof a / sizeof a[0]>());
}

// One of the log2(kLanes) steps of a transposition: the lanes that go to the first (Half = 0) or second result.
// Steps 1 and 2 take even or odd lanes within 128 bits, and later ones exchange whole blocks. Each is one instruction.
template <int Step, int Half>
constexpr int source_lane(int lane) {
  if (Step <= 2) return (lane & 2 ? kLanes : 0) + (lane & ~3) + (lane & 1) * 2 + Half;
  return (lane & Step ? kLanes : 0) + (lane & ~Step) + Half * Step;
}

template <int Step, int Half, class Vector>
FAC_INLINE Vector exchange(Vector a, Vector b) {
  return bits_as<Vector>(shuffle<source_lane<Step, Half>>(bits_as<Floats>(a), bits_as<Floats>(b)));
}

template <int Step = 1>
FAC_INLINE void transpose(Floats (&rows)[kLanes]) {
  if constexpr (Step < kLanes) {
    FAC_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i & Step) continue;
      const Floats a = rows[i], b = rows[i + Step];
      rows[i] = exchange<Step, 0>(a, b);
      rows[i + Step] = exchange<Step, 1>(a, b);
    }
    transpose<2 * Step>(rows);
  }
}

// Lane i of the result is rows[i] folded by `combine`. It can be done in two stages: a smaller Count folds that many
// rows part of the way, into one vector, and Done says that each of `rows` stands for so many.
template <int Count = kLanes, int Done = 1, class Vector, class Combine>
FAC_INLINE Vector fold_each(const Vector* rows, Combine combine) {
  if constexpr (Count == Done) {
    return *rows;
  } else {
    constexpr int kHalf = Count / 2;
    const Vector a = fold_each<kHalf, Done>(rows, combine), b = fold_each<kHalf, Done>(rows + kHalf / Done, combine);
    return combine(exchange<kHalf, 0>(a, b), exchange<kHalf, 1>(a, b));
  }
}

constexpr auto kAdd = [](auto a, auto b) FAC_LAMBDA { return a + b; };

template <int Step = 1, class Vector, class Combine>
FAC_INLINE auto fold(Vector x, Combine combine) {
  if constexpr (Step == kLanes) {
    return x[0];
  } else {
    return fold<2 * Step>(combine(exchange<Step, 0>(x, x), exchange<Step, 1>(x, x)), combine);
  }
}

FAC_INLINE float sum_of(Floats x) { return fold(x, kAdd); }

// Calls body(std::integral_constant<int, n>()), for n from 1 to Most.
template <int Most, class Body>
FAC_INLINE void with_constant(Index n, Body body) {
  if constexpr (Most > 1) {
    if (n < Most) return with_constant<Most - 1>(n, body);
  }
  body(std::integral_constant<int, Most>());
}

}  // namespace fac::FAC_ISA
