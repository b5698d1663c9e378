// Fetching the rows that come next. One head's rows lie too far apart for the hardware to guess.
#pragma once

#include "attention/schedule.h"
#include "attention/scores.h"

namespace fac::FAC_ISA {

// From the start of a row. Past a limit, the hardware takes over.
FAC_INLINE Index prefetched_bytes(const Tensor& x) { return std::min<Index>(x.shape[3] * x.stride[3], 1024); }

// One sequence's part of a tensor with a row for each query and head. A copy of the strides can stay in registers.
struct TokenRows {
  FAC_INLINE TokenRows(const Tensor& x, const Sequence& sequence)
      : base(x.at(sequence.q_row, sequence.q_start, 0)),
        token_stride(x.stride[1]),
        head_stride(x.stride[2]),
        bytes(prefetched_bytes(x)) {}

  FAC_INLINE char* at(Index query, Index head) const { return base + query * token_stride + head * head_stride; }

  char* const base;
  const Index token_stride, head_stride, bytes;
};

// Cache lines to be fetched a few at a time, while arithmetic hides the wait.
class Prefetcher {
 public:
  void clear() { next_ = count_ = 0; }

  FAC_INLINE void add(const void* row, Index bytes) {
    using Addresses = uintptr_t __attribute__((vector_size(kTogether * sizeof(uintptr_t))));
    const uintptr_t first = reinterpret_cast<uintptr_t>(row);
    const Index count = count_, end = std::min<Index>(count + (first % 64 + bytes + 63) / 64, kMostLines);
    Addresses lines = first + Addresses{0, 64, 128, 192};
    for (Index i = count; i < end; i += kTogether, lines += 64 * kTogether)
      std::memcpy(lines_ + i, &lines, sizeof lines);
    count_ = end;
  }

  void add_keys(const Problem& problem, const Sequence& sequence, Index head_k, Range keys) {
    Slot slots[kMostTileKeys];
    problem.locate(sequence, keys, slots);
    add_slots(problem, head_k, slots, keys.size());
  }

  void add_keys(const Problem& problem, const Sequence& sequence, Index head_k, const int32_t* keys, Index count) {
    Slot slots[kMostTileKeys];
    problem.locate(sequence, keys, count, slots);
    add_slots(problem, head_k, slots, count);
  }

  // The heads of a GQA group often share their entries.
  FAC_INLINE void add_masks(const Problem& problem, Index sequence, const Row& row, Range keys) {
    for (const DenseMask& mask : problem.dense_masks) {
      if (mask.x.stride[3] != mask.bytes || !mask.x.stride[2] || mask.covers_last_keys) continue;
      const char* entries = mask.x.at(sequence, row.head, row.query, keys.first);
      if (std::exchange(last_entries_, entries) != entries) add(entries, keys.size() * mask.bytes);
    }
  }

  // Sets the pace so that `steps` calls of step() fetch everything, within what the memory system can keep in flight.
  void spread_over(Index steps) { pace_ = std::min<Index>(ceil_div(count_, steps), 24); }

  FAC_INLINE void step() {
    const Index end = std::min(next_ + pace_, count_);
    for (Index i = next_; i < end; ++i) __builtin_prefetch(lines_[i], 0, 2);
    next_ = end;
  }

 private:
  void add_slots(const Problem& problem, Index head_k, const Slot* slots, Index count) {
    for (const Tensor* stored : {&problem.k, &problem.v}) {
      const Tensor x = *stored;  // a copy cannot be aliased by the list
      for (Index n = 0; n < count; ++n) add(x.at(slots[n].row, slots[n].token, head_k), prefetched_bytes(x));
    }
  }

  static constexpr Index kMostLines = 1536, kTogether = 4;
  const char* lines_[kMostLines + kTogether];
  const char* last_entries_ = nullptr;
  Index next_ = 0, count_ = 0, pace_ = 0;
};

}  // namespace fac::FAC_ISA
