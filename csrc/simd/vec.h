// Operations on vectors. Those that need intrinsics come from the file named after this build's instruction set.
#pragma once

#include "simd/types.h"

// clang-format off
#define FAC_HEADER(name) FAC_QUOTE(simd/name.h)
// clang-format on
#include FAC_HEADER(FAC_ISA)

namespace fac::FAC_ISA {

#define FAC_JOIN(a, b) a##b
#define FAC_TRAITS(name) FAC_JOIN(name, _traits)
template <class Word>
constexpr bool kBrings = FAC_TRAITS(FAC_ISA)::Brought::kHas<Word>;
template <class Word>
constexpr bool kFused = FAC_TRAITS(FAC_ISA)::Fused::kHas<Word>;
template <class Word>
constexpr bool kFast = FAC_TRAITS(FAC_ISA)::Fast::kHas<Word>;

FAC_INLINE Floats load(const float* address) { return read<Floats>(address); }
FAC_INLINE Words load(const uint32_t* address) { return read<Words>(address); }
FAC_INLINE Ints load(const int32_t* address) { return read<Ints>(address); }
FAC_INLINE Packed<Bf16Pair> load(const Bf16Pair* address) { return {read<Words>(address)}; }
FAC_INLINE Packed<Int16Pair> load(const Int16Pair* address) { return {read<Words>(address)}; }

template <class Vector>
FAC_INLINE void store(void* address, Vector value) {
  std::memcpy(address, &value, sizeof value);
}

// GCC would copy the struct in pieces.
template <class Pair>
FAC_INLINE void store(void* address, Packed<Pair> pairs) {
  store(address, pairs.bits);
}

FAC_INLINE Floats splat(float value) { return value - Floats{}; }
FAC_INLINE Words splat(uint32_t value) { return value - Words{}; }
FAC_INLINE Ints splat(int32_t value) { return value - Ints{}; }
FAC_INLINE Packed<Bf16Pair> splat(Bf16Pair value) { return {splat(uint32_t(value))}; }
FAC_INLINE Packed<Int16Pair> splat(Int16Pair value) { return {splat(uint32_t(value))}; }
FAC_INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }

// A factor of a product. An instruction set may have a better way to load one.
template <class Word>
FAC_INLINE auto broadcast(const Word* address) {
  return splat(*address);
}

FAC_INLINE Ints lane_numbers() {
  return ints_from([](int lane) { return lane; });
}

FAC_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }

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
constexpr auto kMaximum = [](Floats a, Floats b) FAC_LAMBDA { return maximum(a, b); };
constexpr auto kMinimum = [](Floats a, Floats b) FAC_LAMBDA { return minimum(a, b); };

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
