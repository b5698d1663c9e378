// Fetching the rows that come next. One head's rows lie too far apart for the hardware to guess.
#pragma once

#include "attention/schedule.h"
#include "attention/scores.h"

namespace fac::FAC_ISA {

// From the start of a row. Past a limit, the hardware takes over.
FAC_INLINE Index prefetched_bytes(const Tensor& x) { return std::min<Index>(x.shape[3] * x.stride[3], 1024); }

// Rows to be fetched a few at a time, while arithmetic hides both the wait and the work of finding their cache lines.
class Prefetcher {
 public:
  void clear() { next_ = end_ = rows_; }

  FAC_INLINE void add(const void* row, Index bytes) {
    if (end_ < std::end(rows_)) *end_++ = {uintptr_t(row), uintptr_t(row) + bytes};
  }

  void add_keys(const Problem& problem, const Sequence& sequence, Index head_k, Range keys) {
    problem.for_each_run(sequence, keys,
                         [&](Slot slot, Index count) FAC_LAMBDA { add_run(problem, head_k, slot, count); });
  }

  void add_keys(const Problem& problem, const Sequence& sequence, Index head_k, const int32_t* keys, Index count) {
    Slot slots[kMostTileKeys];
    problem.locate(sequence, keys, count, slots);
    for (Index n = 0; n < count; ++n) add_run(problem, head_k, slots[n], 1);
  }

  // The heads of a GQA group often share their entries.
  FAC_INLINE void add_masks(const Problem& problem, Index sequence, const Row& row, Range keys) {
    for (const DenseMask& mask : problem.dense_masks) {
      if (mask.x.stride[3] != mask.bytes || !mask.x.stride[2] || mask.covers_last_keys) continue;
      const char* entries = mask.x.at(sequence, row.head, row.query, keys.first);
      if (std::exchange(last_entries_, entries) != entries) add(entries, keys.size() * mask.bytes);
    }
  }

  // Sets the pace so that `steps` calls of step() fetch everything.
  void spread_over(Index steps) { pace_ = ceil_div(end_ - rows_, steps); }

  FAC_INLINE void step() {
    const Bytes *row = next_, *const end = next_ + std::min(pace_, end_ - next_);
    for (Index lines = 0; row < end && lines < kMostInFlight; ++row) {
      for (uintptr_t line = row->first & -64; line < row->end; line += 64, ++lines)
        __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
    }
    next_ = row;
  }

 private:
  struct Bytes {
    uintptr_t first, end;
  };

  FAC_INLINE void add_run(const Problem& problem, Index head_k, Slot slot, Index count) {
    for (const Tensor* x : {&problem.k, &problem.v}) {
      const Index stride = x->stride[1], bytes = prefetched_bytes(*x);
      uintptr_t row = uintptr_t(x->at(slot.row, slot.token, head_k));
      Bytes* next = end_;
      end_ += std::min(count, std::end(rows_) - end_);
      for (const Bytes* const end = end_; next < end; row += stride) *next++ = {row, row + bytes};
    }
  }

  static constexpr Index kMostInFlight = 24;  // cache lines
  Bytes rows_[3 * kMostTileKeys], *end_ = rows_;
  const Bytes* next_ = rows_;
  const char* last_entries_ = nullptr;
  Index pace_ = 0;
};

}  // namespace fac::FAC_ISA
