// Fetching the rows that the packed products need next. One head's rows lie too far apart for the hardware to guess.
#pragma once

#include "attention/problem.h"
#include "simd/vec.h"

namespace fac::FAC_ISA {

constexpr Index kMostTileKeys = 256;
constexpr Index kRowsAhead = 8;  // for a loop that reads row after row

// Whole cache lines from the start of a row. Past a limit, the hardware takes over.
inline Index prefetched_bytes(const Tensor& x) { return std::min<Index>(x.shape[3] * x.stride[3], 1024); }

FAC_INLINE void prefetch_row(const Tensor& x, Slot slot, Index head) {
  const char* row = x.at(slot.row, slot.token, head);
  for (Index byte = 0, bytes = prefetched_bytes(x); byte < bytes; byte += 64) __builtin_prefetch(row + byte);
}

// Cache lines to be fetched a few at a time, while arithmetic hides the wait.
class Prefetcher {
 public:
  void clear() { next_ = count_ = 0; }

  FAC_INLINE void add(const Tensor& x, Slot slot, Index head) {
    const char* row = x.at(slot.row, slot.token, head);
    const Index lines = std::min(ceil_div(prefetched_bytes(x), 64), kMostLines - count_);
    for (Index i = 0; i < lines; ++i) lines_[count_ + i] = row + 64 * i;
    count_ += lines;
  }

  void add_keys(const Problem& problem, const Sequence& sequence, Index head_k, Range keys) {
    Slot slots[kMostTileKeys];
    problem.locate(sequence, keys, slots);
    for (const Tensor* x : {&problem.k, &problem.v}) {
      for (Index n = 0; n < keys.size(); ++n) add(*x, slots[n], head_k);
    }
  }

  void add_queries(const Problem& problem, const Sequence& sequence, Index head_k, Range queries) {
    const Index group = problem.group();
    for (Index query = queries.first; query < queries.end; ++query) {
      for (Index g = 0; g < group; ++g) add(problem.q, {sequence.q_row, sequence.q_start + query}, head_k * group + g);
    }
  }

  // Sets the pace so that `steps` calls of step() fetch everything, within what the memory system can keep in flight.
  void spread_over(Index steps) { pace_ = std::min<Index>(ceil_div(count_, steps), 16); }

  FAC_INLINE void step() {
    const Index end = std::min(next_ + pace_, count_);
    for (Index i = next_; i < end; ++i) __builtin_prefetch(lines_[i], 0, 2);
    next_ = end;
  }

 private:
  static constexpr Index kMostLines = 1024;
  const char* lines_[kMostLines];
  Index next_ = 0, count_ = 0, pace_ = 0;
};

}  // namespace fac::FAC_ISA
