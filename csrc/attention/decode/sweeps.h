// The inner loops of decode. Keys and values are read where they lie, with channels in the lanes, and are widened in
// registers. Where one load's channels do not divide a row, the last load ends with the row and overlaps the one
// before.
#pragma once

#include "attention/decode/products.h"
#include "matmul/registers.h"
#include "simd/pairs.h"

namespace fac::FAC_ISA {

template <class Format>
constexpr Index kLoadChannels = kPerWord<typename Format::Word>* kLanes;

// The tokens and the head that a step prefetches, one cache line for each that it reads. That keeps memory working at
// the pace of the arithmetic.
struct Ahead {
  const char* const* tokens;  // or null
  Index offset;

  FAC_INLINE void fetch(Index n, Index byte) const { __builtin_prefetch(tokens[n] + offset + byte); }
};

// Calls body(first row, first column, offset of the head, ahead) for each head and `steps` tokens of each stream.
template <class Body>
FAC_INLINE void for_each_head(const Sweep& shared_sweep, Index steps, Body body) {
  const Sweep sweep = shared_sweep;
  const Index heads = sweep.heads.size(), width = steps * kStreams;
  const Index lead = std::min(ceil_div(kLeadBytes, steps * sweep.head_bytes), ceil_div(sweep.columns, width) * heads);
  const Index first = sweep.heads.first * sweep.head_bytes, end = sweep.heads.end * sweep.head_bytes;
  Ahead ahead{sweep.tokens + lead / heads * width, first + lead % heads * sweep.head_bytes};
  for (Index column = 0; column < sweep.columns; column += width) {
    for (Index offset = first, row = 0; offset < end; offset += sweep.head_bytes, row += sweep.rows) {
      body(row, column, offset, Ahead{sweep.prefetches ? ahead.tokens : nullptr, ahead.offset});
      if ((ahead.offset += sweep.head_bytes) == end) ahead = {ahead.tokens + width, first};
    }
  }
}

// The same for up to four rows at a time, whose number comes first.
template <class Body>
FAC_INLINE void for_each_step(const Sweep& sweep, Index steps, Body body) {
  for_each_head(sweep, steps, [&, all = sweep.rows](Index row, Index column, Index offset, Ahead ahead) FAC_LAMBDA {
    for (Index left = all, count; left > 0; left -= count, row += count, ahead.tokens = nullptr) {
      count = next_rows<4>(left);
      with_constant<4>(count, [&](auto rows) FAC_LAMBDA { body(rows, row, column, offset, ahead); });
    }
  });
}

// The products of the rows with one token of each stream.
template <class Format, int Rows, class Word = typename Format::Word>
__attribute__((noinline)) void dot_step(const void* const* rows, const char* const* tokens, Ahead ahead, Index offset,
                                        Index channels, float* lines) {
  constexpr Index kLoad = kLoadChannels<Format>, kKeys = std::min(kLanes, kRegisters / (Rows > 3 ? 8 : 4));
  constexpr Index kFolded = std::min<Index>(kStreams, kLanes), kHeld = std::min(kKeys, kFolded);
  const Word* queries[Rows];
  FAC_UNROLL
  for (int i = 0; i < Rows; ++i) queries[i] = static_cast<const Word*>(rows[i]);
  Sums<Word> partial[Rows][kStreams / kHeld];
  _Pragma("GCC unroll 1") for (Index first = 0; first < kStreams; first += kHeld) {
    Sums<Word> sums[Rows][kHeld] = {};
    const char* keys[kHeld];
    FAC_UNROLL
    for (int n = 0; n < kHeld; ++n) keys[n] = tokens[first + n] + offset;
    // Takes `loads` of them, from channel c on.
    const auto multiply = [&](auto loads, std::size_t c, std::size_t stored_channel) FAC_LAMBDA {
      constexpr int kLoads = decltype(loads)::value;
      const std::size_t byte = stored_channel * Format::kBits / 8;
      if (ahead.tokens && c * Format::kBits % 512 == 0) {
        FAC_UNROLL
        for (int n = 0; n < kHeld; ++n) ahead.fetch(first + n, byte);
      }
      FAC_UNROLL
      for (int j = 0; j < kLoads; ++j) {
        add_outer_product(
            sums, [&](int i) FAC_LAMBDA { return load(queries[i] + c / kPerWord<Word> + j * kLanes); },
            [&](int n) FAC_LAMBDA { return Format::load(keys[n] + byte, j * kLoad); });
      }
    };
    constexpr Index kUnrolled = std::min<Index>(4, 512 / (kLoad * Format::kBits));
    Index c = 0;
    for (; c + kUnrolled * kLoad <= channels; c += kUnrolled * kLoad) multiply(Fixed<kUnrolled>(), c, c);
    for (; c < channels; c += kLoad) multiply(Fixed<1>(), c, std::min(c, channels - kLoad));
    FAC_UNROLL
    for (int i = 0; i < Rows; ++i) partial[i][first / kHeld] = fold_each<kHeld>(sums[i], kAdd);
  }
  FAC_UNROLL
  for (int i = 0; i < Rows; ++i) {
    FAC_UNROLL
    for (Index n = 0; n < kStreams; n += kFolded) {
      auto sums = fold_each<kFolded, kHeld>(partial[i] + n / kHeld, kAdd);
      if constexpr (kFolded < kLanes) sums += exchange<kFolded, 1>(sums, sums);
      std::memcpy(lines + i * kDecodeLine + n, &sums, kFolded * sizeof(float));
    }
  }
}

template <class Format>
void dot(const Sweep& sweep, const void* const* queries, void* lines) {
  for_each_step(sweep, 1,
                [&, tokens = sweep.tokens, channels = sweep.channels](auto rows, Index row, Index column, Index offset,
                                                                      Ahead ahead) FAC_LAMBDA {
                  dot_step<Format, rows()>(queries + row, tokens + column, ahead, offset, channels,
                                           static_cast<float*>(lines) + row * kDecodeLine + column);
                });
}

// Adds `steps` tokens of each stream to the rows' sums, for Vectors * kLanes channels. A pair holds one channel of two
// tokens, which leaves the sums of one load out of order.
template <class Format, int Rows, int Vectors, class Word>
__attribute__((noinline)) void weigh_step(const Word* weights, const char* const* tokens, Ahead ahead, Index offset,
                                          Index steps, float* place) {
  Sums<Word> sums[Rows][Vectors];
  FAC_UNROLL
  for (int n = 0; n < Rows * Vectors; ++n) {
    sums[n / Vectors][n % Vectors] = read<Sums<Word>>(place + n / Vectors * kSumsPanel + n % Vectors * kLanes);
  }
  do {
    FAC_UNROLL
    for (int k = 0; k < kStreams / kPerWord<Word>; ++k, tokens += kPerWord<Word>) {
      if (ahead.tokens) {
        constexpr int kLines = ceil_div(Vectors * kLanes * Format::kBits, 512);
        FAC_UNROLL
        for (int n = 0; n < kPerWord<Word> * kLines; ++n) ahead.fetch(k * kPerWord<Word> + n / kLines, n % kLines * 64);
      }
      const auto values = [&](int j) FAC_LAMBDA {
        if constexpr (kPerWord<Word> == 1) {
          return Format::load(tokens[0] + offset, j * kLanes);
        } else {
          const auto a = Format::load(tokens[0] + offset, j / 2 * 2 * kLanes);
          const auto b = Format::load(tokens[1] + offset, j / 2 * 2 * kLanes);
          return j % 2 ? interleave<1>(a, b) : interleave<0>(a, b);
        }
      };
      add_outer_product(
          sums, [&](int i) FAC_LAMBDA { return broadcast(&weights[i * kDecodeLine + k]); }, values);
      FAC_UNROLL
      for (int n = 0; n < Rows * Vectors; ++n) keep_in_order(sums[n / Vectors][n % Vectors]);
    }
    weights += kStreams / kPerWord<Word>;
    if (ahead.tokens) ahead.tokens += kStreams;
  } while (--steps);
  FAC_UNROLL
  for (int n = 0; n < Rows * Vectors; ++n) {
    store(place + n / Vectors * kSumsPanel + n % Vectors * kLanes, sums[n / Vectors][n % Vectors]);
  }
}

// The same for the channels from `c` on.
template <class Format, int Rows, int Vectors, class Word>
FAC_INLINE void weigh_channels(const Word* weights, const char* const* tokens, Ahead ahead, Index offset, Index steps,
                               Index channels, TileSums sums, Index c) {
  constexpr bool kNarrowest = Vectors == kPerWord<Word>;
  constexpr Index kSpan = Vectors * kLanes;
  for (; c + (kNarrowest ? 1 : kSpan) <= channels; c += kSpan) {
    const std::size_t first = kNarrowest ? std::min(c, channels - kSpan) : c;
    const bool starts_line = std::size_t(c) * Format::kBits % 512 == 0;
    const Index byte = first * Format::kBits / 8;
    weigh_step<Format, Rows, Vectors>(weights, tokens, {starts_line ? ahead.tokens : nullptr, ahead.offset + byte},
                                      offset + byte, steps, sums.at(0, c));
  }
  if constexpr (!kNarrowest) {
    if (c < channels)
      weigh_channels<Format, Rows, Vectors / 2>(weights, tokens, ahead, offset, steps, channels, sums, c);
  }
}

template <class Format, class Word = typename Format::Word>
void weigh(const Sweep& sweep, const void* weights, TileSums sums) {
  for_each_step(sweep, kWeighedSteps,
                [=, tokens = sweep.tokens, channels = sweep.channels, columns = sweep.columns](
                    auto rows, Index row, Index column, Index offset, Ahead ahead) FAC_LAMBDA {
                  constexpr int kVectors = kRegisters == 32 || rows() <= 2 + (kPerWord<Word> == 1) ? 4 : 2;
                  const Word* first =
                      static_cast<const Word*>(weights) + row * kDecodeLine + std::size_t(column) / kPerWord<Word>;
                  weigh_channels<Format, rows(), kVectors>(first, tokens + column, ahead, offset,
                                                           std::min(kWeighedSteps, (columns - column) / kStreams),
                                                           channels, {sums.at(row, 0), sums.rows}, 0);
                });
}

}  // namespace fac::FAC_ISA
