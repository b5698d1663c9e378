// The vector types, which are the compiler's portable ones, and what an instruction set says of itself.
#pragma once

#include <type_traits>
#include <utility>

#include "runtime/tensor.h"

#define FAC_LAMBDA __attribute__((always_inline))
#define FAC_UNROLL _Pragma("GCC unroll 16")

namespace fac::FAC_ISA {

constexpr int kLanes = FAC_BITS / 32;

// A number that the compiler knows.
template <Index Value>
using Fixed = std::integral_constant<Index, Value>;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));  // two to a lane
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));

// A Word is what one lane of a product's operand holds: a float, or narrower values for a dot-product instruction.
enum class Bf16Pair : uint32_t {};   // summed in fp32
enum class Int16Pair : uint32_t {};  // summed in int32
enum class Int8Quad : uint32_t {};   // likewise

template <class Pair>
struct Packed {
  Words bits;
};

template <class Word>
constexpr Index kPerWord = std::is_same_v<Word, float> ? 1 : (std::is_same_v<Word, Int8Quad> ? 4 : 2);

template <class Word>
using Sums = std::conditional_t<std::is_same_v<Word, Int16Pair> || std::is_same_v<Word, Int8Quad>, Ints, Floats>;

// A build extends another, FAC_BASE, or else that names the build itself. It compiles kernels only for the Words whose
// instructions it brings, and hands other calls to its base.
template <class... Word>
struct WordList {
  template <class Other>
  static constexpr bool kHas = (std::is_same_v<Word, Other> || ...);
};

// An instruction set whose tile registers multiply a Word says so here, and defines them.
template <class Word>
inline constexpr bool kTiled = false;
struct TileRegisters;

// Likewise one that multiplies blocks of two rows by two columns, and defines multiply_add_block.
template <class Word>
inline constexpr bool kMultipliesBlocks = false;

// An instruction set with kScalesByExponent defines these: x - floor(x), and x * 2^floor(n).
Floats fraction_of(Floats x);
Floats times_exp2(Floats x, Floats n);

template <class To, class From>
FAC_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  return read<To>(&from);
}

template <class Pick, std::size_t... Lane>
FAC_INLINE Ints ints_from(Pick pick, std::index_sequence<Lane...>) {
  return Ints{pick(Lane)...};
}

// {pick(0), pick(1), ...}
template <class Pick>
FAC_INLINE Ints ints_from(Pick pick) {
  return ints_from(pick, std::make_index_sequence<kLanes>());
}

}  // namespace fac::FAC_ISA
