// Two 16-bit values to a word, for the dot-product instructions, which do twice the work of a multiply-add.
#pragma once

#include <limits>

#include "simd/formats.h"
#include "simd/vec_math.h"

namespace fac::FAC_ISA {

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

FAC_INLINE Packed<Int16Pair> round_to(Int16Pair, Floats first, Floats second) {
  return {Words(shuffle<even_lane>(Shorts(first + kRounder), Shorts(second + kRounder)))};
}

// Rounds 2 * kLanes floats, in order. For integers, they must fit.
template <class Word>
FAC_INLINE Packed<Word> to_pairs(Floats first, Floats second) {
  return round_to(Word(), first, second);
}

// Turns `count` floats into int16, at half the offset, with the largest at the end of the range. Returns the value of
// one step, which is not finite unless all the floats are.
FAC_INLINE float quantize(const float* values, Index count, Int16Pair* out) {
  Ints largest{};  // as integers, NaN is the largest of all
  for (Index c = 0; c < count; c += kLanes) {
    const Ints magnitude = bits_as<Ints>(load(values + c)) & 0x7fffffff;
    largest = magnitude > largest ? magnitude : largest;
  }
  const float step = std::max(bits_as<float>(fold(largest, [](Ints a, Ints b) { return a > b ? a : b; })) / 32767,
                              std::numeric_limits<float>::min());
  for (Index c = 0; c < count; c += 2 * kLanes) {
    store(out + c / 2, to_pairs<Int16Pair>(load(values + c) * (1 / step), load(values + c + kLanes) * (1 / step)));
  }
  return step;
}

// Copies `channels` bf16 values along x's last axis, whatever its stride. Zeros fill the last vector.
FAC_INLINE void load_pairs(const Tensor& x, const char* row, Index channels, void* words) {
  uint16_t* out = static_cast<uint16_t*>(words);
  Index c = 0;
  if (const Index last = channels - 2 * kLanes; x.stride[3] == 2 && last >= 0) {
    for (; c < last; c += 2 * kLanes) {
      const Words pairs = read<Words>(row + 2 * c);
      keep_in_order(pairs);  // or the compiler would call memcpy
      store(out + c, pairs);
    }
    store(out + c, Words{});
    return store(out + last, read<Words>(row + 2 * last));
  }
  if (x.stride[3] == 2) {
    store(out, Words{});
    return void(std::memcpy(out, row, 2 * channels));
  }
  for (; c < round_up(channels, 2 * kLanes); ++c) out[c] = c < channels ? read<uint16_t>(row + c * x.stride[3]) : 0;
}

// These formats' `load` reads the 2 * kLanes channels from c on. Its lane i holds channel c + channel(i).

struct BFloat16Pairs {
  using Word = Bf16Pair;
  static constexpr int kBits = 16;
  static constexpr int channel(int lane) { return lane; }
  static FAC_INLINE Packed<Word> load(const char* row, Index c) { return {read<Words>(row + 2 * c)}; }
};

struct Int8Pairs {
  using Word = Int16Pair;
  static constexpr int kBits = 8;
  static constexpr int channel(int lane) { return lane; }
  static FAC_INLINE Packed<Word> load(const char* row, Index c) { return {Words(load_int8_as_shorts(row + c))}; }
};

// Each quarter of the vector gets all the bytes, and keeps one of every four channels.
struct Int4Pairs {
  using Word = Int16Pair;
  static constexpr int kBits = 4;
  static constexpr int channel(int lane) { return lane % (kLanes / 2) * 4 + lane / (kLanes / 2); }
  static FAC_INLINE Packed<Word> load(const char* row, Index c) {
    const Words copies = load_in_each_quarter(row + (c >> 1));
    const Words to_top = bits_as<Words>(ints_from([](int lane) { return 12 - lane / (kLanes / 4) * 4; }));
    return {Words(Shorts(copies << to_top) >> 12)};
  }
};

// Calls body(Format()) for the format that reads this type as vectors of Word.
template <class Word, class Body>
FAC_INLINE void with_format_of(Dtype dtype, Body body) {
  if constexpr (std::is_same_v<Word, float>) {
    with_format(dtype, body);
  } else if constexpr (std::is_same_v<Word, Bf16Pair>) {
    body(BFloat16Pairs());
  } else {
    dtype == Dtype::int8 ? body(Int8Pairs()) : body(Int4Pairs());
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
