// A tile's tokens, in the order in which decode visits them.
#pragma once

#include "attention/decode/products.h"
#include "attention/tiles.h"
#include "simd/vec.h"

namespace fac::FAC_ISA {

using Addresses = uintptr_t __attribute__((vector_size(sizeof(Words))));
constexpr Index kAddresses = sizeof(Addresses) / sizeof(uintptr_t);

// Column `step * kStreams + stream` holds token `stream * steps + step`.
class Streams {
 public:
  void locate(const Problem& problem, const Sequence& sequence, Range keys) {
    first_key_ = keys.first, count_ = keys.size(), runs_ = 0;
    problem.for_each_run(sequence, keys,
                         [&](Slot slot, Index length) FAC_LAMBDA { slots_[runs_] = slot, lengths_[runs_++] = length; });
    list(problem.k, nullptr, in_k_);
  }

  void locate(const Problem& problem, const Sequence& sequence, const Tile& tile) {
    if (!tile.gathered && tile.spoilt.empty()) return locate(problem, sequence, tile.keys);
    first_key_ = tile.keys.first, count_ = runs_ = tile.count;
    tile.locate(problem, sequence, slots_);
    std::fill_n(lengths_, runs_, 1);
    list(problem.k, nullptr, in_k_);
  }

  Index steps() const { return ceil_div(count_, kStreams); }
  Index columns() const { return steps() * kStreams; }
  Index padded_columns() const { return round_up(columns(), 2 * kLanes); }

  // The key in each padded column, or -1.
  void list_keys(const Tile& tile, int32_t* keys) const {
    const int32_t length = steps(), count = count_, first = first_key_;
    for (int32_t j = 0, end = padded_columns(); j < end; j += kLanes) {
      const Words columns = Words(lane_numbers() + j);
      const Ints step = Ints(columns / uint32_t(kStreams)), token = Ints(columns % uint32_t(kStreams)) * length + step;
      store(keys + j, ((step < length) & (token < count)) ? token + first : -1);
    }
    for (Index j = 0; tile.gathered && j < columns(); ++j) keys[j] = keys[j] < 0 ? -1 : tile.chosen[keys[j] - first];
  }

  // Each column's address in x, under its first head. Where there is no token it is `filler`, or else the first token.
  __attribute__((noinline)) void list(const Tensor& x, const char* filler, const char** addresses) const {
    const Index row_bytes = x.stride[0], token_bytes = x.stride[1], length = steps();
    Addresses spacing;
    for (Index n = 0; n < kAddresses; ++n) spacing[n] = n * token_bytes;
    const char *in_order[kDecodeKeys + kStreams], **next = in_order;
    for (Index r = 0; r < runs_; next += lengths_[r++]) {
      Addresses run = uintptr_t(x.data + slots_[r].row * row_bytes + slots_[r].token * token_bytes) + spacing;
      for (Index n = 0, end = lengths_[r]; n < end; n += kAddresses, run += kAddresses * token_bytes)
        store(next + n, run);
    }
    if (count_) std::fill_n(next, kStreams, filler ? filler : in_order[0]);
    for (Index step = 0; step < length; ++step) {
      FAC_UNROLL
      for (Index n = 0; n < kStreams; ++n) *addresses++ = in_order[n * length + step];
    }
  }

  // Those of k, without a filler.
  const char* const* in_k() const { return in_k_; }

 private:
  Index first_key_ = 0, count_ = 0, runs_ = 0;
  Slot slots_[kDecodeKeys];  // of each run's first token
  int32_t lengths_[kDecodeKeys];
  const char* in_k_[kDecodeKeys];
};

}  // namespace fac::FAC_ISA
