// The keys, or the values, of a decode task's heads: where each token lies, what to prefetch, and the scales.
#pragma once

#include "attention/decode/products.h"
#include "attention/schedule.h"
#include "attention/tiles.h"
#include "runtime/scratch.h"
#include "simd/formats.h"

namespace fac::FAC_ISA {

// A tile's tokens, dealt into streams. Column `step * kStreams + stream` holds token `stream * steps + step`.
struct Streams {
  Range keys{};
  Index first_head = 0, steps = 0;
  Slot slots[kDecodeKeys];

  void locate(const Problem& problem, const Task& task, Range tile) {
    keys = tile, first_head = task.heads_k.first, steps = ceil_div(tile.size(), kStreams);
    if (steps) problem.locate(problem.sequences[task.sequence], tile, slots);
  }

  // The keys of a gathered tile are numbered as if they were consecutive.
  void locate(const Problem& problem, const Task& task, const Tile& tile) {
    keys = {tile.keys.first, tile.keys.first + tile.count};
    first_head = task.heads_k.first, steps = ceil_div(tile.count, kStreams);
    tile.locate(problem, problem.sequences[task.sequence], slots);
  }

  Index columns() const { return steps * kStreams; }
  Index padded_columns() const { return round_up(columns(), 2 * kLanes); }

  // The keys of a column and of those after it, with -1 where there is none.
  FAC_INLINE Ints keys_from(Index column) const {
    const Ints columns = lane_numbers() + int32_t(column), step = columns / int32_t(kStreams);
    const Ints found = columns % int32_t(kStreams) * int32_t(steps) + step + int32_t(keys.first);
    return ((step < int32_t(steps)) & (found < int32_t(keys.end))) ? found : -1;
  }

  // Lists the addresses in x of the first `count` steps, with `filler` where there is no token.
  __attribute__((noinline)) void list(const Tensor& x, Index count, const char* filler, const char** addresses) const {
    const char* base = x.at(0, 0, first_head);
    const Index row_bytes = x.stride[0], token_bytes = x.stride[1], tokens = keys.size(), length = steps;
    for (Index stream = 0; stream < kStreams; ++stream) {
      const Slot* slot = slots + stream * length;
      const Index real = std::min({count, length, tokens - stream * length});
      Index step = 0;
      for (; step < real; ++step)
        addresses[step * kStreams + stream] = base + slot[step].row * row_bytes + slot[step].token * token_bytes;
      for (; step < count; ++step) addresses[step * kStreams + stream] = filler;
    }
  }
};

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
        stored_(stored),
        scale_(scale),
        heads_(task.heads_k),
        k_row_(problem.sequences[task.sequence].k_row),
        head_bytes_(stored.shape[3] * stored.stride[3]),
        most_lead_(std::max(kWeighedSteps, ceil_div(kLeadBytes, heads_.size() * head_bytes_))),
        zeros_(scratch.take<char>(heads_.size() * head_bytes_)),
        channel_scales_(scratch.take<float>(padded_channels)) {
    std::memset(zeros_, 0, heads_.size() * head_bytes_);
  }

  void start_tile(const Streams& tile, const Streams& next) {
    columns_ = tile.columns(), padded_columns_ = tile.padded_columns();
    lead_ = std::min(most_lead_, tile.steps);
    tile.list(stored_, tile.steps, zeros_, tokens_);
    next.list(stored_, lead_, zeros_, tokens_ + columns_);
    if (!by_token()) return;
    next.list(scale_, next.steps, zeros_, scales_);
    for (Index column = 0; column < next.columns(); ++column) __builtin_prefetch(scales_[column], 0, 2);
    tile.list(scale_, padded_columns_ / kStreams, scale_.at(tile.slots[0].row, tile.slots[0].token, heads_.first),
              scales_);
  }

  // For a tile whose first tokens no earlier tile has fetched.
  FAC_INLINE void prefetch_lead() const {
    for (Index first = 0; first < lead_ * kStreams; first += kStreams) {
      for (Index byte = 0; byte < heads_.size() * head_bytes_; byte += 64) {
        for (Index stream = 0; stream < kStreams; ++stream) __builtin_prefetch(tokens_[first + stream] + byte, 0, 2);
      }
    }
  }

  // Heads count from the task's first.
  Sweep sweep(Range heads, Index rows, bool prefetches) const {
    return {tokens_, prefetches ? tokens_ + lead_ * kStreams : nullptr, columns_, heads, head_bytes_, channels, rows};
  }

  bool scaled() const { return bool(scale_); }

  // For each column, what a stored value must be multiplied by, apart from scales that go by channel.
  void column_scales(Index head, float* factors) const {
    const Index offset = head * scale_.stride[2], columns = padded_columns_;
    if (!by_token()) {
      const float factor =
          !scale_ || scale_.stride[3] ? 1 : load_scalar(scale_, scale_.at(k_row_, 0, heads_.first + head));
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
  // How far each stream's prefetches run ahead of the arithmetic.
  static constexpr Index kLeadBytes = 2048;

  bool by_token() const { return !scale_.stride[3] && (scale_.stride[0] || scale_.stride[1]); }

  const Tensor &stored_, &scale_;
  const Range heads_;
  const Index k_row_, head_bytes_, most_lead_;  // the lead is in steps
  char* const zeros_;
  float* const channel_scales_;
  Index columns_ = 0, padded_columns_ = 0, lead_ = 0;
  const char* tokens_[2 * kDecodeKeys];  // this tile's, and then the next one's first
  const char* scales_[kDecodeKeys];
};

}  // namespace fac::FAC_ISA
