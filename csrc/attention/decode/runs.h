// The inner loops of the direct products: up to four rows against one head of a short run of tokens.
//
// They take a token's channels a group at a time: as many as one load gives. Where those do not divide the channels,
// the last group ends with the row and so overlaps the one before it.
#pragma once

#include "attention/softmax.h"
#include "matmul/matmul.h"
#include "simd/pairs.h"

namespace fac::FAC_ISA {

constexpr Index kRun = 16;
static_assert(kWeightStep % kRun == 0);

template <class Word>
constexpr Index kGroup = kPerWord<Word>* kLanes;

struct Run {
  const char* const* tokens;
  Index offset, channels;    // the offset leads from a token to its head
  const char* const* ahead;  // null, or lines to prefetch at the pace of the reading: at most one a token and group
};

// Prefetches as many lines as are begun by step `step` of a loop that reads Bytes at each.
template <Index Bytes>
FAC_INLINE void keep_pace(const char* const*& ahead, Index step = 0) {
  const Index lines = ceil_div((step + 1) * Bytes, 64) - ceil_div(step * Bytes, 64);
  if (!ahead) return;
  FAC_UNROLL
  for (Index i = 0; i < lines; ++i) __builtin_prefetch(*ahead++, 0, 2);
}

// Writes the rows' products with the keys. With integers, the word after a query is the value of its step.
template <class Format, int Rows>
__attribute__((noinline)) void dot_keys(const Run& run, ForwardRow* const* rows, float* lines) {
  using Word = typename Format::Word;
  constexpr Index kStep = kGroup<Word>, kKeys = std::min(kLanes, kRegisters / (Rows > 3 ? 8 : 4));
  constexpr Index kStepBytes = kKeys * kStep * Format::kBits / 8;
  const Index channels = run.channels;
  const char* const* ahead = run.ahead;
  const Word* queries[Rows];
  FAC_UNROLL
  for (int i = 0; i < Rows; ++i) queries[i] = static_cast<const Word*>(rows[i]->q);
  Sums<Word> partial[Rows][kRun / kKeys];
  for (Index first = 0; first < kRun; first += kKeys) {
    Sums<Word> sums[Rows][kKeys] = {};
    const char* keys[kKeys];
    FAC_UNROLL
    for (int n = 0; n < kKeys; ++n) keys[n] = run.tokens[first + n] + run.offset;
    const auto step = [&](Index word, Index channel) FAC_LAMBDA {
      add_outer_product(
          sums, [&](int i) FAC_LAMBDA { return load(queries[i] + word); },
          [&](int n) FAC_LAMBDA { return Format::load(keys[n], channel); });
    };
    Index c = 0, word = 0;
    for (; c + 4 * kStep <= channels; c += 4 * kStep, word += 4 * kLanes) {
      FAC_UNROLL
      for (int j = 0; j < 4; ++j) {
        keep_pace<kStepBytes>(ahead, j);
        step(word + j * kLanes, c + j * kStep);
      }
    }
    for (; c < channels; c += kStep, word += kLanes) {
      keep_pace<kStepBytes>(ahead);
      step(word, std::min(c, channels - kStep));
    }
    FAC_UNROLL
    for (int i = 0; i < Rows; ++i) partial[i][first / kKeys] = fold_each<kKeys>(sums[i], kAdd);
  }
  for (int i = 0; i < Rows; ++i) {
    for (Index n = 0; n < kRun; n += kLanes) {
      const auto sums = fold_each<kLanes, kKeys>(partial[i] + n / kKeys, kAdd);
      if constexpr (std::is_same_v<Word, Int16Pair>) {
        const float step = read<float>(queries[i] + ceil_div(channels, kStep) * kLanes);
        store(lines + i * kLineStride + n, to_floats(sums) * step);
      } else {
        store(lines + i * kLineStride + n, sums);
      }
    }
  }
}

// Adds the weighted values to the rows' outputs, for channels from `c` on, Vectors at a time. A word pairs one channel
// of two tokens, which leaves a group's sums out of order. With integers, `steps` gives the value of each row's step.
template <class Format, int Rows, int Vectors, class Word>
FAC_INLINE void weigh_values(const Run& run, ForwardRow* const* rows, const Word* weights, const float* steps,
                             const char* const* ahead, Index c) {
  constexpr bool kIntegers = std::is_same_v<Word, Int16Pair>, kNarrowest = Vectors == kPerWord<Word>;
  constexpr Index kSpan = Vectors * kLanes, kStepBytes = kPerWord<Word> * kSpan * Format::kBits / 8;
  constexpr Index kDepth = kRun / kPerWord<Word>, kUnrolled = std::clamp<Index>(64 / kStepBytes, 2, kDepth);
  const Index channels = run.channels;
  for (; c + (kNarrowest ? 1 : kSpan) <= channels; c += kSpan) {
    const Index offset = run.offset + std::min(c, channels - kSpan) * Format::kBits / 8;
    Sums<Word> sums[Rows][Vectors] = {};
    const char* const* tokens = run.tokens;
    _Pragma("GCC unroll 1") for (const Word* weight = weights; weight < weights + kDepth;) {
      FAC_UNROLL
      for (int k = 0; k < kUnrolled; ++k, ++weight, tokens += kPerWord<Word>) {
        keep_pace<kStepBytes>(ahead, k);
        const auto values = [&](int j) FAC_LAMBDA {
          if constexpr (kPerWord<Word> == 1) {
            return Format::load(tokens[0] + offset, j * kLanes);
          } else {
            const auto a = Format::load(tokens[0] + offset, j / 2 * kGroup<Word>);
            const auto b = Format::load(tokens[1] + offset, j / 2 * kGroup<Word>);
            return j % 2 ? interleave<1>(a, b) : interleave<0>(a, b);
          }
        };
        add_outer_product(
            sums, [&](int i) FAC_LAMBDA { return splat(weight[i * kLineStride]); }, values);
      }
    }
    FAC_UNROLL
    for (int i = 0; i < Rows; ++i) {
      float* out = rows[i]->out + c;
      FAC_UNROLL
      for (int j = 0; j < Vectors; ++j, out += kLanes) {
        if constexpr (kIntegers) {
          store(out, load(out) + to_floats(sums[i][j]) * steps[i]);
        } else {
          store(out, load(out) + sums[i][j]);
        }
      }
    }
  }
  if constexpr (!kNarrowest) {
    if (c < channels) weigh_values<Format, Rows, Vectors / 2>(run, rows, weights, steps, ahead, c);
  }
}

}  // namespace fac::FAC_ISA
