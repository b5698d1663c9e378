#include "attention/decode/products.h"

#include <array>
#include <limits>

#include "attention/decode/byte_sweeps.h"
#include "attention/decode/sweeps.h"

namespace fac::FAC_ISA {
namespace {

// These formats' `load` reads the 2 * kLanes channels from c on. Its 16-bit lane i holds channel c + channel(i).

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

// These read twice as many, one to a byte.

struct Int8Quads {
  using Word = Int8Quad;
  static constexpr int kBits = 8;
  static FAC_INLINE Packed<Word> load(const char* row, Index c) { return {read<Words>(row + c)}; }
};

// Each half of the vector gets all the bytes. The first keeps the even channels, and the second the odd ones.
struct Int4Quads {
  using Word = Int8Quad;
  static constexpr int kBits = 4;
  static FAC_INLINE Packed<Word> load(const char* row, Index c) {
    using Longs = uint64_t __attribute__((vector_size(kVectorBytes)));
    const Words copies = Words(read<uint64_t>(row + (c >> 1)) - Longs{});
    const Words to_top = bits_as<Words>(ints_from([](int lane) { return lane < kLanes / 2 ? 4 : 0; }));
    return {Words(SignedBytes(copies << to_top) >> 4)};
  }

  // The byte in which `load` leaves channel c.
  static constexpr int place(int c) { return c % 2 * kVectorBytes / 2 + c / 2; }
};

template <class Format, int Half>
constexpr int loaded_channel(int lane) {
  return Format::channel(Half * kLanes + lane);
}

// Where a channel's sum lies, among those over both halves of interleaved loads.
template <class Format, int Half>
constexpr int interleaved_place(int lane) {
  int place = 0;
  while (Format::channel(interleaved_lane(place / kLanes, place % kLanes)) != Half * kLanes + lane) ++place;
  return place;
}

template <int (*First)(int), int (*Second)(int)>
void permute(float* values, Index count) {
  for (Index c = 0; c < count; c += 2 * kLanes) {
    const Floats a = load(values + c), b = load(values + c + kLanes);
    store(values + c, shuffle<First>(a, b));
    store(values + c + kLanes, shuffle<Second>(a, b));
  }
}

template <class Format>
void arrange_query(float* query, Index channels) {
  const Index whole = round_down(channels, kLoadChannels<Format>), padded = round_up(channels, kLoadChannels<Format>);
  if (whole < padded)
    std::fill(query + whole, std::copy_backward(query + whole, query + channels, query + padded), 0.0f);
  if constexpr (std::is_same_v<Format, Int4Pairs>)
    permute<loaded_channel<Format, 0>, loaded_channel<Format, 1>>(query, padded);
  if constexpr (std::is_same_v<Format, Int4Quads>) {
    for (float* part = query; part < query + padded; part += kVectorBytes) {
      const auto channels = read<std::array<float, kVectorBytes>>(part);
      for (int c = 0; c < kVectorBytes; ++c) part[Format::place(c)] = channels[c];
    }
  }
}

template <class Format>
void arrange_output(float* output, Index channels) {
  const Index whole = round_down(channels, kLoadChannels<Format>), padded = round_up(channels, kLoadChannels<Format>);
  if constexpr (kPerWord<typename Format::Word> == 2)
    permute<interleaved_place<Format, 0>, interleaved_place<Format, 1>>(output, padded);
  if constexpr (std::is_same_v<Format, Int4Quads>) {
    for (float* part = output; part < output + padded; part += kVectorBytes) {
      const auto sums = read<std::array<float, kVectorBytes>>(part);
      for (int c = 0; c < kVectorBytes; ++c) part[c] = sums[Format::place(c)];
    }
  }
  if (whole < padded) std::copy(output + padded - (channels - whole), output + padded, output + whole);
}

// The power of two that puts the largest magnitude just within int16, so that most 16-bit floats are whole multiples
// of it. It is NaN unless all the values are finite.
template <class Word>
float integer_step(const float* values, Index count) {
  const auto larger = [](Ints a, Ints b) FAC_LAMBDA { return a > b ? a : b; };
  Ints magnitudes{};  // as integers, NaN is the largest of all
  for (Index c = 0; c < count; c += kLanes)
    magnitudes = larger(bits_as<Ints>(load(values + c)) & 0x7fffffff, magnitudes);
  const uint32_t largest = fold(magnitudes, larger);
  if (largest >= 0x7f800000) return std::numeric_limits<float>::quiet_NaN();
  // The addition carries into the exponent of a value that would round up to 2^15, or beyond two signed bytes.
  constexpr uint32_t kCarry = std::is_same_v<Word, Int8Quad> ? 0x10100 : 0x100;
  return bits_as<float>((std::max((largest + kCarry) >> 23, 15u) - 14) << 23);
}

template <class Word>
float round(float* values, Index count, void* memory) {
  Word* words = static_cast<Word*>(memory);
  if constexpr (std::is_same_v<Word, float>) {
    for (Index c = 0; c < count; c += kLanes) store(words + c, load(values + c));
    return 1;
  } else if constexpr (std::is_same_v<Word, Bf16Pair>) {
    for (Index c = 0; c < count; c += 2 * kLanes)
      store(words + c / 2, to_pairs<Word>(load(values + c), load(values + c + kLanes)));
    return 1;
  } else {
    const float step = integer_step<Word>(values, count), inverse = 1 / step;
    for (Index c = 0; c < count; c += 2 * kLanes) {
      const Floats a = load(values + c), b = load(values + c + kLanes);
      store(words + c / 2, to_pairs<Int16Pair>(a * inverse, b * inverse));
      store(values + c, a - (a * inverse + kRounder - kRounder) * step);
      store(values + c + kLanes, b - (b * inverse + kRounder - kRounder) * step);
    }
    if constexpr (std::is_same_v<Word, Int8Quad>) split_into_bytes(words, count);
    return step;
  }
}

template <class Format, class Word = typename Format::Word>
Products products_of() {
  const float largest_integer = std::is_same_v<Sums<Word>, Ints> ? 1u << (Format::kBits - 1) : 0;
  Products products{kLoadChannels<Format>, largest_integer, arrange_query<Format>, arrange_output<Format>, round<Word>};
  if constexpr (std::is_same_v<Word, Int8Quad>) {
    products.dot = dot_bytes<Format>, products.weigh = weigh_bytes<Format>;
  } else {
    products.dot = dot<Format>, products.weigh = weigh<Format>;
  }
  return products;
}

// A template, so that a build compiles only the branches that it takes.
template <class Floating = float, class Bf16 = BFloat16Pairs,
          class Int8 = std::conditional_t<kBrings<Int8Quad>, Int8Quads, Int8Pairs>,
          class Int4 = std::conditional_t<kBrings<Int8Quad>, Int4Quads, Int4Pairs>>
Products choose(Dtype stored, Index channels, Dtype query) {
  const bool may_round = query != Dtype::float32;  // it would show in fp32
  if constexpr (kBrings<typename Bf16::Word>) {
    if (may_round && channels >= kLoadChannels<Bf16> && stored == Dtype::bfloat16) return products_of<Bf16>();
  }
  if constexpr (kBrings<typename Int8::Word>) {
    // The sums of a wider head could overflow.
    const bool fits = channels >= kLoadChannels<Int8> && channels <= 512;
    if (may_round && fits && stored == Dtype::int8) return products_of<Int8>();
    if (may_round && fits && stored == Dtype::int32) return products_of<Int4>();
  }
  if constexpr (kBrings<Floating>) {
    Products products;
    with_format(stored, [&](auto format) { products = products_of<decltype(format)>(); });
    return products;
  } else {
    return FAC_BASE::products_for(stored, channels, query);
  }
}

}  // namespace

Products products_for(Dtype stored, Index channels, Dtype query) { return choose(stored, channels, query); }

}  // namespace fac::FAC_ISA
