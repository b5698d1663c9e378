// Keeps fp32 outputs exact over very many keys.
//
// Once a row has met a dominant key, each further tile adds little to a large sum, and loses its low bits. So a row's
// output moves into a double whenever it enters another stretch of keys.
#pragma once

#include <cmath>

#include "attention/prefill/block.h"
#include "attention/schedule.h"
#include "runtime/scratch.h"

namespace fac::FAC_ISA {

class LongSums {
 public:
  LongSums(const Problem& problem, const Task& task, Index rows, Scratch& scratch)
      : channels_(problem.head_dim_v()),
        active_(problem.precision > kFloat16Precision && problem.sequences[task.sequence].seqlen_k > 2 * kStretch),
        earlier_(active_ ? scratch.take<Earlier>(rows) : nullptr),
        sums_(active_ ? scratch.take<double>(rows * channels_) : nullptr) {}

  explicit operator bool() const { return active_; }

  // `number` is the row's place in the task, and `key` the first of the tile that it is about to take.
  void start(Index number, Index key) const { earlier_[number] = {key / kStretch, 0, false}; }

  void enter(Index number, const PrefillRow& row, Index key, float to_log2) const {
    Earlier& earlier = earlier_[number];
    if (earlier.stretch == key / kStretch) return;
    gather(number, row, to_log2);
    earlier = {key / kStretch, row.max, true};
    std::fill_n(row.out, channels_, 0.0f);
  }

  void finish(Index number, const PrefillRow& row, float to_log2) const {
    if (!earlier_[number].any) return;
    gather(number, row, to_log2);
    for (Index c = 0; c < channels_; ++c) row.out[c] = sums_[number * channels_ + c];
  }

 private:
  static constexpr Index kStretch = 4096;

  struct Earlier {
    Index stretch;
    float max;  // to which the sums are relative
    bool any;
  };

  void gather(Index number, const PrefillRow& row, float to_log2) const {
    const Earlier& earlier = earlier_[number];
    double* sums = sums_ + number * channels_;
    if (!earlier.any) std::fill_n(sums, channels_, 0.0);
    const double rescale = earlier.any ? std::exp2(double((earlier.max - row.max) * to_log2)) : 0;
    for (Index c = 0; c < channels_; ++c) sums[c] = sums[c] * rescale + row.out[c];
  }

  const Index channels_;
  const bool active_;
  Earlier* const earlier_;
  double* const sums_;
};

}  // namespace fac::FAC_ISA
