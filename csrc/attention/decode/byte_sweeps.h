// The inner loops of decode on an int8 or int4 cache, for processors whose dot product takes bytes but not int16.
//
// A query or a weight is still an int16, but split into two signed bytes: 256 * high + low. The sums are therefore the
// same as those of sweeps.h. A vector of high bytes is followed by the vector of their low bytes.
#pragma once

#include "attention/decode/sweeps.h"

namespace fac::FAC_ISA {

constexpr int kVectorBytes = 4 * kLanes;
using SignedBytes = int8_t __attribute__((vector_size(kVectorBytes)));

template <int Parity>
constexpr int every_other(int lane) {
  return 2 * lane + Parity;
}

template <int Lanes, int Half>
constexpr int zipping(int lane) {
  return lane % 2 * Lanes + Half * Lanes / 2 + lane / 2;
}

// In place, and in whole pairs of vectors. No value may exceed 127 * 256 + 127.
inline void split_into_bytes(void* values, Index count) {
  char* address = static_cast<char*>(values);
  for (Index n = 0; n < count; n += kVectorBytes, address += 2 * kVectorBytes) {
    using Unsigned = uint16_t __attribute__((vector_size(kVectorBytes)));
    const Unsigned a = read<Unsigned>(address), b = read<Unsigned>(address + kVectorBytes);
    // A low byte that reads as negative has borrowed from the high one.
    store(address, shuffle<every_other<1>>(SignedBytes(a + 128), SignedBytes(b + 128)));
    store(address + kVectorBytes, shuffle<every_other<0>>(SignedBytes(a), SignedBytes(b)));
  }
}

FAC_INLINE Ints join_sums(Ints high, Ints low) { return Ints((Words(high) << 8) + Words(low)); }

// As dot_step. The two bytes of a query count as two rows.
template <class Format, int Rows, class Word = typename Format::Word>
FAC_INLINE void dot_bytes_step(const void* const* rows, Step step, Index channels, float* lines) {
  constexpr int kKeys = Rows > 2 ? 2 : 4;
  const char* queries[Rows];
  FAC_UNROLL
  for (int i = 0; i < Rows; ++i) queries[i] = static_cast<const char*>(rows[i]);
  _Pragma("GCC unroll 1") for (Index first = 0; first < kStreams; first += kKeys) {
    const char* keys[kKeys];
    FAC_UNROLL
    for (int n = 0; n < kKeys; ++n) keys[n] = step.tokens[first + n] + step.offset;
    for (Index byte = 0; step.ahead && byte < channels * Format::kBits / 8; byte += 64) {
      FAC_UNROLL
      for (int n = 0; n < kKeys; ++n) step.fetch(first + n, byte);
    }
    Ints sums[2 * Rows][kKeys] = {};
    for (Index c = 0; c < channels; c += kVectorBytes) {
      const Index stored_channel = std::min(c, channels - kVectorBytes);
      add_outer_product(
          sums,
          [&](int i) FAC_LAMBDA { return Packed<Word>{read<Words>(queries[i / 2] + 2 * c + i % 2 * kVectorBytes)}; },
          [&](int n) FAC_LAMBDA { return Format::load(keys[n], stored_channel); });
    }
    FAC_UNROLL
    for (int i = 0; i < Rows; ++i) {
      Ints joined[kLanes];
      FAC_UNROLL
      for (int n = 0; n < kLanes; ++n) joined[n] = join_sums(sums[2 * i][n % kKeys], sums[2 * i + 1][n % kKeys]);
      const Ints products = fold_each(joined, kAdd);
      std::memcpy(lines + i * kDecodeLine + first, &products, kKeys * sizeof(int32_t));
    }
  }
}

template <class Format>
void dot_bytes(const Sweep& sweep, const void* const* queries, void* lines) {
  for_each_step(sweep, kStreams,
                [=, channels = sweep.channels](auto rows, Index row, Index column, Step step) FAC_LAMBDA {
                  dot_bytes_step<Format, rows()>(queries + row, step, channels,
                                                 static_cast<float*>(lines) + row * kDecodeLine + column);
                });
}

// One load of each of four tokens, transposed so that a word holds one channel of them all.
template <class Format, class Word>
FAC_INLINE void load_quads(const char* const* tokens, Index offset, Packed<Word> (&quads)[4]) {
  const auto token = [&](int n) FAC_LAMBDA { return SignedBytes(Format::load(tokens[n] + offset, 0).bits); };
  const SignedBytes a = token(0), b = token(1), c = token(2), d = token(3);
  const auto two_vectors = [&](auto half) FAC_LAMBDA {
    constexpr int kHalf = decltype(half)::value;
    const Shorts ab = Shorts(shuffle<zipping<kVectorBytes, kHalf>>(a, b));
    const Shorts cd = Shorts(shuffle<zipping<kVectorBytes, kHalf>>(c, d));
    quads[2 * kHalf] = {Words(shuffle<zipping<2 * kLanes, 0>>(ab, cd))};
    quads[2 * kHalf + 1] = {Words(shuffle<zipping<2 * kLanes, 1>>(ab, cd))};
  };
  two_vectors(Fixed<0>()), two_vectors(Fixed<1>());
}

// Adds 4 * Quads tokens to the sums of one head's rows. The transposed values stay in registers for all the rows.
template <class Format, int Quads, class Word = typename Format::Word>
__attribute__((noinline)) void weigh_bytes_step(const char* weights, Index rows, Step step, Index channels,
                                                TileSums sums) {
  for (Index c = 0; c < channels; c += kVectorBytes) {
    const Index byte = step.offset + (std::min(c, channels - kVectorBytes) >> (Format::kBits == 4));
    if (step.ahead && std::size_t(c) * Format::kBits % 512 == 0) {
      for (int n = 0; n < 4 * Quads; ++n) step.fetch(n, byte - step.offset);
    }
    Packed<Word> values[Quads][4];
    FAC_UNROLL
    for (int quad = 0; quad < Quads; ++quad) load_quads<Format>(step.tokens + 4 * quad, byte, values[quad]);
    for (Index row = 0; row < rows; ++row) {
      const char* line = weights + row * kDecodeLine * sizeof(Word);
      const Packed<Word> high{read<Words>(line)}, low{read<Words>(line + kVectorBytes)};
      float* const place = sums.at(row, c);
      FAC_UNROLL
      for (int j = 0; j < 4; ++j) {
        Ints high_sums{}, low_sums = read<Ints>(place + j * kLanes);
        const auto add = [&](auto quad) FAC_LAMBDA {
          high_sums = multiply_add(values[quad][j], high, quad, high_sums);
          low_sums = multiply_add(values[quad][j], low, quad, low_sums);
        };
        add(Fixed<0>()), add(Fixed<1>());
        if constexpr (Quads == 4) add(Fixed<2>()), add(Fixed<3>());
        store(place + j * kLanes, join_sums(high_sums, low_sums));
      }
    }
  }
}

template <class Format>
void weigh_bytes(const Sweep& sweep, const void* weights, TileSums sums) {
  constexpr Index kWidth = 16;  // one vector holds a byte of each weight
  static_assert(Format::kBits && kWidth == 2 * kStreams);
  for_each_head(sweep, kWidth, [&, rows = sweep.rows](Index row, Index column, Step step) FAC_LAMBDA {
    const auto add = step.columns == kWidth ? weigh_bytes_step<Format, 4> : weigh_bytes_step<Format, 2>;
    add(static_cast<const char*>(weights) + row * kDecodeLine * sizeof(float) + 2 * column, rows, step, sweep.channels,
        {sums.at(row, 0), sums.rows});
  });
}

}  // namespace fac::FAC_ISA
