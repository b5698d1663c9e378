// Fetching the rows that the packed products need next. One head's rows lie too far apart for the hardware to guess.
#pragma once

#include "problem.h"
#include "vec.h"

namespace fac::FAC_ISA {

constexpr Index kRowsAhead = 8;  // for a loop that reads row after row

// Whole cache lines from the start of a row. Past a limit, the hardware takes over.
inline Index prefetched_bytes(const Tensor& x) { return std::min<Index>(x.shape[3] * x.stride[3], 1024); }

FAC_INLINE void prefetch_row(const Tensor& x, Slot slot, Index head) {
  const char* row = x.at(slot.row, slot.token, head);
  for (Index byte = 0, bytes = prefetched_bytes(x); byte < bytes; byte += 64) __builtin_prefetch(row + byte);
}

// Rows to be fetched a few at a time, while arithmetic hides the wait.
class RowPrefetcher {
 public:
  void clear() { rows_.clear(), next_ = 0; }

  void add_keys(const Problem& problem, const Sequence& sequence, Index head_k, Range keys) {
    slots_.resize(keys.size());
    problem.locate(sequence, keys, slots_.data());
    for (const Tensor* x : {&problem.k, &problem.v}) {
      for (const Slot& slot : slots_) rows_.push_back({x->at(slot.row, slot.token, head_k), prefetched_bytes(*x)});
    }
  }

  // `x` is laid out as q is.
  void add_queries(const Problem& problem, const Tensor& x, const Sequence& sequence, Index head_k, Range queries) {
    const Index group = problem.group(), bytes = prefetched_bytes(x);
    for (Index query = queries.first; query < queries.end; ++query) {
      const char* row = x.at(sequence.q_row, sequence.q_start + query, head_k * group);
      for (Index g = 0; g < group; ++g) rows_.push_back({row + g * x.stride[2], bytes});
    }
  }

  // Sets the pace so that `steps` calls of step() fetch everything, within what the memory system can keep in flight.
  void spread_over(Index steps) { pace_ = std::min<Index>(ceil_div(rows_.size(), steps), 4); }

  FAC_INLINE void step() {
    for (const Index end = std::min<Index>(next_ + pace_, rows_.size()); next_ < end; ++next_) {
      for (Index byte = 0; byte < rows_[next_].bytes; byte += 64) __builtin_prefetch(rows_[next_].first + byte, 0, 2);
    }
  }

 private:
  struct Bytes {
    const char* first;
    Index bytes;
  };
  std::vector<Bytes> rows_;
  std::vector<Slot> slots_;
  Index next_ = 0, pace_ = 0;
};

}  // namespace fac::FAC_ISA
