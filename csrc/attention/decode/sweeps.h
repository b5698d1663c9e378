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

// One head of some consecutive columns.
struct Step {
  const char *const *tokens, *const *ahead;  // those to read, and those to prefetch or else null
  Index columns, offset, ahead_offset;       // of their heads, in bytes

  // A step prefetches one cache line for each that it reads, which keeps memory working at the pace of the arithmetic.
  FAC_INLINE void fetch(Index column, Index byte) const { __builtin_prefetch(ahead[column] + (ahead_offset + byte)); }
};

// Calls body(first row, first column, step) for each head and `width` columns.
template <class Body>
FAC_INLINE void for_each_head(const Sweep& shared_sweep, Index width, Body body) {
  const Sweep sweep = shared_sweep;
  const Index heads = sweep.heads.size(), first = sweep.heads.first * sweep.head_bytes;
  const Index lead =
      std::min(ceil_div(kLeadBytes * kStreams, width * sweep.head_bytes), (kMostLead / width - 1) * heads);
  const char* const* ahead = sweep.tokens + lead / heads * width;
  Index ahead_offset = first + lead % heads * sweep.head_bytes;
  for (Index column = 0, end = first + sweep.token_bytes(); column < sweep.columns; column += width) {
    const Index columns = std::min(width, sweep.columns - column);
    for (Index offset = first, row = 0; offset < end; offset += sweep.head_bytes, row += sweep.rows) {
      body(row, column, Step{sweep.tokens + column, sweep.prefetches ? ahead : nullptr, columns, offset, ahead_offset});
      if ((ahead_offset += sweep.head_bytes) == end) ahead += width, ahead_offset = first;
    }
  }
}

// In a function of its own, `body` gets all the registers.
template <class Rows, class Body>
__attribute__((noinline)) void sweep_rows(const Sweep& sweep, Index width, Rows rows, const Body& shared_body) {
  const Body body = shared_body;  // a copy cannot be aliased by what it stores
  for_each_head(sweep, width, [&](Index row, Index column, Step step) FAC_LAMBDA { body(rows, row, column, step); });
}

// Calls body(number of rows, first row, first column, step) for up to four rows at a time.
template <class Body>
FAC_INLINE void for_each_step(const Sweep& sweep, Index width, const Body& body) {
  if (sweep.rows <= 4)
    return with_constant<4>(sweep.rows, [&](auto rows) FAC_LAMBDA { sweep_rows(sweep, width, rows, body); });
  for_each_head(sweep, width, [&, all = sweep.rows](Index row, Index column, Step step) FAC_LAMBDA {
    for (Index left = all, count; left > 0; left -= count, row += count, step.ahead = nullptr) {
      count = next_rows<4>(left);
      with_constant<3>(count - 1, [&](auto fewer) FAC_LAMBDA {
        body(std::integral_constant<int, fewer() + 1>(), row, column, step);
      });
    }
  });
}

// The products of the rows with one token of each stream.
template <class Format, int Rows, class Word = typename Format::Word>
FAC_INLINE void dot_step(const void* const* queries, Step step, Index channels, float* lines) {
  constexpr Index kLoad = kLoadChannels<Format>, kLoadBytes = kLoad * Format::kBits / 8;
  constexpr Index kUnrolled = std::min<Index>(4, 64 / kLoadBytes), kFolded = std::min<Index>(kStreams, kLanes);
  constexpr Index kHeld = std::min<Index>(kFolded, kRegisters / (Rows > 3 ? 8 : 4));
  Sums<Word> partial[Rows][kStreams / kHeld];
  FAC_UNROLL
  for (Index first = 0; first < kStreams; first += kHeld) {
    Sums<Word> sums[Rows][kHeld] = {};
    // Takes `loads` of them, from this byte of the head and this word of the queries on.
    const auto multiply = [&](auto loads, Index byte, Index word, bool starts_line) FAC_LAMBDA {
      if (step.ahead && starts_line) {
        FAC_UNROLL
        for (int n = 0; n < kHeld; ++n) step.fetch(first + n, byte);
      }
      FAC_UNROLL
      for (int j = 0; j < decltype(loads)::value; ++j) {
        add_outer_product(
            sums, [&](int i) FAC_LAMBDA { return load(static_cast<const Word*>(queries[i]) + word + j * kLanes); },
            [&](int n) FAC_LAMBDA { return Format::load(step.tokens[first + n] + (step.offset + byte), j * kLoad); });
      }
    };
    const Index last = std::size_t(channels - kLoad) * Format::kBits / 8;
    Index byte = 0, word = 0;
    for (; byte + (kUnrolled - 1) * kLoadBytes <= last; byte += kUnrolled * kLoadBytes, word += kUnrolled * kLanes)
      multiply(Fixed<kUnrolled>(), byte, word, kUnrolled * kLoadBytes == 64 || byte % 64 == 0);
    for (; byte < last + kLoadBytes; byte += kLoadBytes, word += kLanes)
      multiply(Fixed<1>(), std::min(byte, last), word, byte % 64 == 0);
    FAC_UNROLL
    for (int i = 0; i < Rows; ++i) partial[i][first / kHeld] = fold_each<kHeld>(sums[i], kAdd);
  }
  // A vector ends up with the products of this many rows.
  constexpr int kTogether = kLanes / kFolded;
  FAC_UNROLL
  for (int n = 0; n < kStreams; n += kFolded) {
    FAC_UNROLL
    for (int first = 0; first < Rows; first += kTogether) {
      const int count = std::min(kTogether, Rows - first);
      Sums<Word> rows[kTogether];
      FAC_UNROLL
      for (int i = 0; i < kTogether; ++i)
        rows[i] = fold_each<kFolded, kHeld>(partial[first + i % count] + n / kHeld, kAdd);
      const Sums<Word> products = fold_each<kLanes, kFolded>(rows, kAdd);
      FAC_UNROLL
      for (int i = 0; i < count; ++i)
        std::memcpy(lines + (first + i) * kDecodeLine + n, reinterpret_cast<const float*>(&products) + i * kFolded,
                    4 * kFolded);
    }
  }
}

template <class Format>
void dot(const Sweep& sweep, const void* const* queries, void* lines) {
  for_each_step(sweep, kStreams,
                [=, channels = sweep.channels](auto rows, Index row, Index column, Step step) FAC_LAMBDA {
                  dot_step<Format, rows()>(queries + row, step, channels,
                                           static_cast<float*>(lines) + row * kDecodeLine + column);
                });
}

// Adds a step's tokens to the rows' sums, for Vectors * kLanes channels. A pair holds one channel of two tokens, which
// leaves the sums of one load out of order.
template <class Format, int Rows, int Vectors, class Word>
FAC_INLINE void weigh_step(const Word* weights, Step step, float* place) {
  Sums<Word> sums[Rows][Vectors];
  FAC_UNROLL
  for (int n = 0; n < Rows * Vectors; ++n) {
    sums[n / Vectors][n % Vectors] = read<Sums<Word>>(place + n / Vectors * kSumsPanel + n % Vectors * kLanes);
  }
  do {
    FAC_UNROLL
    for (int k = 0; k < kStreams / kPerWord<Word>; ++k, step.tokens += kPerWord<Word>, ++weights) {
      if (step.ahead) {
        constexpr int kLines = ceil_div(Vectors * kLanes * Format::kBits, 512);
        FAC_UNROLL
        for (int n = 0; n < kPerWord<Word> * kLines; ++n) step.fetch(n / kLines, n % kLines * 64);
        step.ahead += kPerWord<Word>;
      }
      const auto values = [&](int j) FAC_LAMBDA {
        if constexpr (kPerWord<Word> == 1) {
          return Format::load(step.tokens[0] + step.offset, j * kLanes);
        } else {
          const auto a = Format::load(step.tokens[0] + step.offset, j / 2 * 2 * kLanes);
          const auto b = Format::load(step.tokens[1] + step.offset, j / 2 * 2 * kLanes);
          return j % 2 ? interleave<1>(a, b) : interleave<0>(a, b);
        }
      };
      add_outer_product(
          sums, [&](int i) FAC_LAMBDA { return broadcast(weights + i * kDecodeLine); }, values);
      FAC_UNROLL
      for (int n = 0; n < Rows * Vectors; ++n) keep_in_order(sums[n / Vectors][n % Vectors]);
    }
  } while (step.columns -= kStreams);
  FAC_UNROLL
  for (int n = 0; n < Rows * Vectors; ++n) {
    store(place + n / Vectors * kSumsPanel + n % Vectors * kLanes, sums[n / Vectors][n % Vectors]);
  }
}

// The same for the channels from `c` on.
template <class Format, int Rows, int Vectors, class Word>
FAC_INLINE void weigh_channels(const Word* weights, Step step, Index channels, TileSums sums, Index c) {
  constexpr bool kNarrowest = Vectors == kPerWord<Word>;
  constexpr Index kSpan = Vectors * kLanes;
  for (; c + (kNarrowest ? 1 : kSpan) <= channels; c += kSpan) {
    const std::size_t first = kNarrowest ? std::min(c, channels - kSpan) : c;
    const bool starts_line = kSpan * Format::kBits >= 512 || std::size_t(c) * Format::kBits % 512 == 0;
    const Index byte = first * Format::kBits / 8;
    const Step part{step.tokens, starts_line ? step.ahead : nullptr, step.columns, step.offset + byte,
                    step.ahead_offset + byte};
    weigh_step<Format, Rows, Vectors>(weights, part, sums.at(0, c));
  }
  if constexpr (!kNarrowest) {
    if (c < channels) weigh_channels<Format, Rows, Vectors / 2>(weights, step, channels, sums, c);
  }
}

template <class Format, class Word = typename Format::Word>
void weigh(const Sweep& sweep, const void* weights, TileSums sums) {
  // Two tokens of each stream halve the traffic of the sums. But if they are large, they are read so far out of order
  // that memory slows down, which matters more unless there are many rows.
  const Index width = sweep.token_bytes() > 768 && sweep.rows < 8 ? kStreams : 2 * kStreams;
  for_each_step(sweep, width, [=, channels = sweep.channels](auto rows, Index row, Index column, Step step) FAC_LAMBDA {
    constexpr int kVectors = kRegisters == 32 || rows() <= 2 + (kPerWord<Word> == 1) ? 4 : 2;
    const Word* first = static_cast<const Word*>(weights) + row * kDecodeLine + std::size_t(column) / kPerWord<Word>;
    weigh_channels<Format, rows(), kVectors>(first, step, channels, {sums.at(row, 0), sums.rows}, 0);
  });
}

}  // namespace fac::FAC_ISA
