// Two 16-bit values to a word, for the dot-product instructions, which do twice the work of a multiply-add.
// A uint32_t holds two bf16, whose products are summed in fp32. An int32_t holds two int16, summed in int32.
#pragma once

#include <limits>

#include "simd/formats.h"
#include "simd/vec_math.h"

namespace fac::FAC_ISA {

using Shorts = int16_t __attribute__((vector_size(FAC_BITS / 8)));

template <class Word>
constexpr Index kPerWord = std::is_same_v<Word, float> ? 1 : 2;

template <class Word>
using Sums = std::conditional_t<std::is_same_v<Word, int32_t>, Ints, Floats>;

// The 16-bit lane that word `word` of interleave<Half> takes from each side. The instruction works within 128 bits.
constexpr int interleaved_lane(int half, int word) { return word / 4 * 8 + half * 4 + word % 4; }

template <int Half>
constexpr int interleaving(int lane) {
  return lane % 2 * 2 * kLanes + interleaved_lane(Half, lane / 2);
}

// Pairs each of half of a's 16-bit values with the same one of b.
template <int Half, class Vector>
FAC_INLINE Vector interleave(Vector a, Vector b) {
  return bits_as<Vector>(shuffle<interleaving<Half>>(bits_as<Shorts>(a), bits_as<Shorts>(b)));
}

constexpr int even_lane(int lane) { return 2 * lane; }

// Rounds 2 * kLanes floats, in order. For integers, they must fit.
template <class Word>
FAC_INLINE auto to_pairs(Floats first, Floats second) {
  if constexpr (std::is_same_v<Word, int32_t>) {
    return bits_as<Ints>(shuffle<even_lane>(bits_as<Shorts>(first + kRounder), bits_as<Shorts>(second + kRounder)));
  } else {
#ifdef FAC_BF16_DOT
    return bits_as<Words>(_mm512_cvtne2ps_pbh(second, first));
#endif
  }
}

// Turns `count` floats into int16, at half the offset, with the largest at the end of the range. Returns the value of
// one step, which is not finite unless all the floats are.
FAC_INLINE float quantize(const float* values, Index count, int32_t* out) {
  Ints largest{};  // as integers, NaN is the largest of all
  for (Index c = 0; c < count; c += kLanes) {
    const Ints magnitude = bits_as<Ints>(load(values + c)) & 0x7fffffff;
    largest = magnitude > largest ? magnitude : largest;
  }
  const float step = std::max(bits_as<float>(fold(largest, [](Ints a, Ints b) { return a > b ? a : b; })) / 32767,
                              std::numeric_limits<float>::min());
  for (Index c = 0; c < count; c += 2 * kLanes) {
    store(out + c / 2, to_pairs<int32_t>(load(values + c) * (1 / step), load(values + c + kLanes) * (1 / step)));
  }
  return step;
}

// Copies `channels` bf16 values along x's last axis, whatever its stride. Zeros fill the last vector.
FAC_INLINE void load_pairs(const Tensor& x, const char* row, Index channels, void* words) {
  uint16_t* out = static_cast<uint16_t*>(words);
  Index c = 0;
  if (x.stride[3] == 2) {
    for (; c + 2 * kLanes <= channels; c += 2 * kLanes) store(out + c, read<Words>(row + 2 * c));
    if (c == channels) return;
    store(out + c, Words{});
    return void(std::memcpy(out + c, row + 2 * c, 2 * (channels - c)));
  }
  for (; c < round_up(channels, 2 * kLanes); ++c) out[c] = c < channels ? read<uint16_t>(row + c * x.stride[3]) : 0;
}

// These formats' `load` reads the 2 * kLanes channels from c on. Its lane i holds channel c + channel(i).

struct BFloat16Pairs {
  using Word = uint32_t;
  static constexpr int kBits = 16;
  static constexpr int channel(int lane) { return lane; }
  static FAC_INLINE Words load(const char* row, Index c) { return read<Words>(row + 2 * c); }
};

#if FAC_BITS > 128
struct Int8Pairs {
  using Word = int32_t;
  static constexpr int kBits = 8;
  static constexpr int channel(int lane) { return lane; }
  static FAC_INLINE Ints load(const char* row, Index c) {
#if FAC_BITS == 512
    return bits_as<Ints>(_mm512_cvtepi8_epi16(read<__m256i>(row + c)));
#else
    return bits_as<Ints>(_mm256_cvtepi8_epi16(read<__m128i>(row + c)));
#endif
  }
};

// Each quarter of the vector gets all the bytes, and keeps one of every four channels.
struct Int4Pairs {
  using Word = int32_t;
  static constexpr int kBits = 4;
  static constexpr int channel(int lane) { return lane % (kLanes / 2) * 4 + lane / (kLanes / 2); }
  static FAC_INLINE Ints load(const char* row, Index c) {
#if FAC_BITS == 512
    const Words copies = bits_as<Words>(_mm512_broadcast_i32x4(read<__m128i>(row + (c >> 1))));
#else
    const Words copies = bits_as<Words>(_mm256_set1_epi64x(read<int64_t>(row + (c >> 1))));
#endif
    const Words to_top = bits_as<Words>(ints_from([](int lane) { return 12 - lane / (kLanes / 4) * 4; }));
    return bits_as<Ints>(bits_as<Shorts>(copies << to_top) >> 12);
  }
};
#endif

// Calls body(Format()) for the format that reads this type as vectors of Word.
template <class Word, class Body>
FAC_INLINE void with_format_of(Dtype dtype, Body body) {
  if constexpr (std::is_same_v<Word, float>) {
    with_format(dtype, body);
  } else if constexpr (std::is_same_v<Word, uint32_t>) {
    body(BFloat16Pairs());
  } else {
#if FAC_BITS > 128
    dtype == Dtype::int8 ? body(Int8Pairs()) : body(Int4Pairs());
#endif
  }
}

template <class Format, int Half>
constexpr int loaded_channel(int lane) {
  return Format::channel(Half * kLanes + lane);
}

// Puts 2 * kLanes floats into the order in which Format loads channels.
template <class Format>
FAC_INLINE void order_as_loaded(float* values) {
  const Floats a = load(values), b = load(values + kLanes);
  store(values, shuffle<loaded_channel<Format, 0>>(a, b));
  store(values + kLanes, shuffle<loaded_channel<Format, 1>>(a, b));
}

template <class Format, int Half>
constexpr int interleaved_place(int lane) {
  int place = 0;
  while (Format::channel(interleaved_lane(place / kLanes, place % kLanes)) != Half * kLanes + lane) ++place;
  return place;
}

// Puts sums over both halves of interleaved loads back into the order of their channels.
template <class Format>
FAC_INLINE void order_by_channel(float* sums) {
  const Floats a = load(sums), b = load(sums + kLanes);
  store(sums, shuffle<interleaved_place<Format, 0>>(a, b));
  store(sums + kLanes, shuffle<interleaved_place<Format, 1>>(a, b));
}

}  // namespace fac::FAC_ISA
