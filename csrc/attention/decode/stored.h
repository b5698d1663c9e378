// The keys, or the values, of a direct task's heads: where each token lies, what to prefetch, and the scales.
#pragma once

#include "attention/decode/runs.h"
#include "runtime/threads.h"

namespace fac::FAC_ISA {

constexpr Index kDirectKeys = 128;  // in a tile

class Stored {
 public:
  static bool can_read(const Problem& problem, const Tensor& stored, const Tensor& scale) {
    const bool by_token = scale.stride[1] || (scale.stride[0] && problem.block_table);
    return stored.stride[3] == element_bytes(stored.dtype) && !(by_token && scale.stride[3]);
  }

  // Several heads must lie side by side.
  Stored(const Tensor& stored, const Tensor& scale, Range heads, Index channels, Scratch& scratch)
      : dtype(stored.dtype),
        stored_(stored),
        scale_(scale),
        heads_(heads),
        channels_(channels),
        token_lines_(ceil_div(heads.size() * stored.shape[3] * stored.stride[3], 64)),
        lead_(std::min(round_up(ceil_div(kLeadLines, token_lines_), kRun), kDirectKeys)) {
    const Index lines = kRun * token_lines_, spare = kRun * ceil_div(channels, kLanes);
    ahead_ = scratch.take<const char*>(lines + spare);
    zeros_ = scratch.take<char>(64 * token_lines_);
    std::fill_n(ahead_ + lines, spare, zeros_);
    std::fill_n(zeros_, 64 * token_lines_, 0);
  }

  // The tokens between the prefetches and the arithmetic.
  Index lead() const { return lead_; }

  // Takes a tile of `count` tokens, and up to lead() that follow it. Zeros fill the last run.
  void locate(const Slot* slots, Index count, Index following) {
    const Index known = count + std::min(following, lead_);
    for (Index n = 0; n < known; ++n) tokens_[n] = stored_.at(slots[n].row, slots[n].token, heads_.first);
    std::fill(tokens_ + known, tokens_ + round_up(count, kRun) + lead_, zeros_);
    if (!by_token()) return;
    for (Index n = 0; n < count; ++n) {
      scales_[n] = scale_.at(slots[n].row, slots[n].token, heads_.first);
      __builtin_prefetch(scales_[n]);
    }
  }

  // For a tile whose first tokens no earlier tile has fetched.
  void prefetch_lead() {
    for (Index first = 0; first < lead_; first += kRun) {
      list_lines(first);
      for (Index i = 0; i < kRun * token_lines_; ++i) __builtin_prefetch(ahead_[i], 0, 2);
    }
  }

  // The run from token `first`, at the first head.
  Run start_run(Index first, bool prefetches) {
    if (prefetches) list_lines(first + lead_);
    return {tokens_ + first, 0, channels_, prefetches ? ahead_ : nullptr};
  }

  void next_head(Run& run) const {
    run.offset += stored_.stride[2];
    if (run.ahead) run.ahead += kRun * stored_.shape[3] * stored_.stride[3] / 64;
  }

  // Multiplies each line by its tokens' scales, or by what is left once they have been applied by channel.
  void scale_lines(const Block& block, const Sequence& sequence) const {
    if (!scale_) return;
    const Range columns = widened(block.columns, kLanes);
    const Index head_rows = block.count / heads_.size();
    const float unit = dtype == Dtype::uint8 ? kUnit<Float8> : 1;
    alignas(64) float factors[kDirectKeys] = {};
    for (Index h = 0; h < heads_.size(); ++h) {
      const Index offset = h * scale_.stride[2];
      if (!by_token()) {
        const float factor = scale_.stride[3] ? 1 : load_scalar(scale_, scale_.at(sequence.k_row, 0, heads_.first + h));
        for (Index n = columns.first; n < columns.end; n += kLanes) store(factors + n, splat(factor));
      } else if (scale_.dtype == Dtype::float32) {
        for (Index n = block.columns.first; n < block.columns.end; ++n) factors[n] = read<float>(scales_[n] + offset);
      } else {
        for (Index n = block.columns.first; n < block.columns.end; ++n)
          factors[n] = load_scalar(scale_, scales_[n] + offset);
      }
      for (Index n = columns.first; n < columns.end; n += kLanes) {
        const Floats factor = load(factors + n) * unit;
        for (Index i = h * head_rows; i < (h + 1) * head_rows; ++i)
          store(block.line(i) + n, load(block.line(i) + n) * factor);
      }
    }
  }

  // Multiplies a query or an output by the scales, if they go by channel.
  void scale_channels(float* row, Index channels, const Sequence& sequence, Index head, float* buffer) const {
    if (!scale_.stride[3]) return;
    load_row(scale_, scale_.at(sequence.k_row, 0, head), channels, buffer);
    scale_row(row, channels, buffer);
  }

  const Dtype dtype;

 private:
  // One core needs this much on its way, into L2 and as several ascending streams, to come near the memory's speed.
  static constexpr Index kLeadLines = 256, kStreams = 4;

  bool by_token() const { return !scale_.stride[3] && (scale_.stride[0] || scale_.stride[1]); }

  void list_lines(Index first) {
    using Addresses = uintptr_t __attribute__((vector_size(kStreams * sizeof(uintptr_t))));
    const char** next = ahead_;
    for (Index n = first; n < first + kRun / kStreams; ++n) {
      Addresses lines;
      FAC_UNROLL
      for (Index s = 0; s < kStreams; ++s) lines[s] = reinterpret_cast<uintptr_t>(tokens_[n + s * (kRun / kStreams)]);
      for (Index left = token_lines_; left > 0; --left, lines += 64, next += kStreams) store(next, lines);
    }
  }

  const Tensor &stored_, &scale_;
  const Range heads_;
  const Index channels_, token_lines_, lead_;
  const char** ahead_;
  char* zeros_;
  const char* tokens_[2 * kDirectKeys];
  const char* scales_[kDirectKeys];
};

}  // namespace fac::FAC_ISA
