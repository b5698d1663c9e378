// The keys, or the values, of a decode task's heads: where each token lies, what to prefetch, and the scales.
#pragma once

#include "attention/decode/streams.h"
#include "attention/schedule.h"
#include "runtime/scratch.h"
#include "simd/formats.h"

namespace fac::FAC_ISA {

class Stored {
 public:
  static bool can_read(const Problem& problem, const Tensor& stored, const Tensor& scale, Index channels) {
    const bool by_token = scale.stride[1] || (scale.stride[0] && problem.block_table);
    return channels >= kLanes && stored.stride[3] == element_bytes(stored.dtype) && !(by_token && scale.stride[3]);
  }

  // Several heads must lie side by side.
  Stored(const Problem& problem, const Task& task, const Tensor& stored, const Tensor& scale, Index channels,
         Scratch& scratch)
      : products(products_for(stored.dtype, channels, problem.q.dtype)),
        channels(channels),
        padded_channels(round_up(channels, products.load_channels)),
        k_(problem.k),
        stored_(stored),
        scale_(scale),
        heads_(task.heads_k),
        k_row_(problem.sequences[task.sequence].k_row),
        head_bytes_(stored.shape[3] * stored.stride[3]),
        zeros_(task.careful ? scratch.take<char>(head_bytes_) : nullptr),
        channel_scales_(scale ? scratch.take<float>(padded_channels) : nullptr) {
    if (zeros_) std::memset(zeros_, 0, head_bytes_);
  }

  void start_tile(const Streams& tile) {
    columns_ = tile.columns(), padded_columns_ = tile.padded_columns();
    const Index head_offset = heads_.first * stored_.stride[2];
    if (!zeros_ && stored_.stride[0] == k_.stride[0] && stored_.stride[1] == k_.stride[1]) {
      shift(tile.in_k(), columns_, distance(k_.data, stored_.data) + head_offset, tokens_);
    } else {
      // A token that is read again with a weight of zero would turn an infinite sum into NaN.
      Tensor x = stored_;
      x.data += head_offset;
      tile.list(x, zeros_, tokens_);
    }
    if (!by_token()) return;
    tile.list(scale_, nullptr, scales_);
    std::fill(scales_ + columns_, scales_ + padded_columns_, scales_[0]);
    for (Index n = 0; n < columns_; ++n) __builtin_prefetch(scales_[n] + heads_.first * scale_.stride[2]);
  }

  // These say what is read after this tile's tokens.
  void followed_by(const Stored& other) { follow(other.tokens_, other.columns_, 0); }
  void followed_by(const Streams& next, Index head) { follow(next.in_k(), next.columns(), head * k_.stride[2]); }

  // Heads count from the task's first.
  Sweep sweep(Range heads, Index rows, bool prefetches) const {
    return {tokens_, columns_, heads, head_bytes_, channels, rows, prefetches};
  }

  bool scaled() const { return bool(scale_); }

  // For each column, what a stored value must be multiplied by, apart from scales that go by channel.
  void column_scales(Index head, float* factors) const {
    const Index offset = (heads_.first + head) * scale_.stride[2], columns = padded_columns_;
    if (!by_token()) {
      const float factor = !scale_ || scale_.stride[3] ? 1 : load_scalar(scale_, scale_.at(k_row_, 0, 0) + offset);
      for (Index n = 0; n < columns; n += kLanes) store(factors + n, splat(factor));
    } else if (scale_.dtype == Dtype::float32) {
      for (Index first = 0; first < columns; first += kStreams) {
        FAC_UNROLL
        for (Index n = first; n < first + kStreams; ++n) store(factors + n, read<uint32_t>(scales_[n] + offset));
      }
    } else {
      for (Index n = 0; n < columns; ++n) factors[n] = load_scalar(scale_, scales_[n] + offset);
    }
    if (stored_.dtype == Dtype::uint8) scale_row(factors, columns, kUnit<Float8>);
  }

  // Multiplies a query or an output by the scales, if they go by channel.
  void scale_channels(float* row, Index head) const {
    if (!scale_.stride[3]) return;
    load_row(scale_, scale_.at(k_row_, 0, heads_.first + head), channels, channel_scales_);
    scale_row(row, channels, channel_scales_);
  }

  const Products products;
  const Index channels, padded_channels;

 private:
  static FAC_INLINE uintptr_t distance(const char* from, const char* to) { return uintptr_t(to) - uintptr_t(from); }

  static FAC_INLINE void shift(const char* const* from, Index count, uintptr_t bytes, const char** to) {
    for (Index n = 0; n < count; n += kAddresses) store(to + n, read<Addresses>(from + n) + bytes);
  }

  void follow(const char* const* tokens, Index count, Index offset) {
    count = std::min(count, kMostLead);
    shift(tokens, count, offset, tokens_ + columns_);
    for (Index n = count; n < kMostLead; n += kStreams) std::copy_n(tokens_, kStreams, tokens_ + columns_ + n);
  }

  bool by_token() const { return !scale_.stride[3] && (scale_.stride[0] || scale_.stride[1]); }

  const Tensor &k_, &stored_, &scale_;
  const Range heads_;
  const Index k_row_, head_bytes_;
  char* const zeros_;  // only for a careful task, which has one head
  float* const channel_scales_;
  Index columns_ = 0, padded_columns_ = 0;
  const char* tokens_[kDecodeKeys + kMostLead];  // this tile's, and then the first that are read after them
  const char* scales_[kDecodeKeys];
};

}  // namespace fac::FAC_ISA
