// Carries a state forward through a sequence, a chunk at a time.
#pragma once

#include "delta_rule/chunk.h"

namespace fac::FAC_ISA {

class DeltaScan {
 public:
  DeltaScan(const DeltaTask& task, Scratch& scratch)
      : task_(task),
        state_(Rows::take(scratch, task.depth, task.width)),
        values_(Rows::take(scratch, kChunk, task.width)),
        reads_(Rows::take(scratch, 2 * kChunk, kPanel)) {
    chunk_.allocate(scratch, task.depth);
  }

  Rows state() const { return state_; }  // (depth, width)

  // Takes the chunk that begins at token `first`, and writes its output.
  void advance_with_output(Index first) {
    const Tensor& out = task_.problem.out;
    advance<true>(first, values_);
    ChunkFetcher{task_, first + kChunk}.values(out);
    for (Index i = 0; i < chunk_.count; ++i) {
      store_row(out, task_.value_at(out, first + i), task_.columns, values_[i], task_.problem.scale);
    }
  }

  // A token's error is what the state before it leaves unexplained of its value. Its update is beta times that.
  void advance_with_errors(Index first, Rows errors) { advance<false>(first, errors); }
  void advance(Index first) { advance<false>(first, values_); }

 private:
  // One panel of the state goes through all of its products while it is in L1.
  template <bool Output>
  void advance(Index first, Rows values) {
    const Tensor& v = task_.problem.v;
    chunk_.read(task_, first);
    load_tokens(v, task_.value_at(v, first), chunk_.count, task_.columns, values);
    const ChunkFetcher next{task_, first + kChunk};
    next.inputs();
    for (Index column = 0; column < task_.width; column += kPanel) {
      const Index columns = std::min<Index>(kPanel, task_.width - column);
      const Rows panel = state_.from(0, column);
      product(reads_, chunk_.keys_queries, panel, {Output ? 2 * kChunk : kChunk, task_.head_dim, columns});
      if (column == 0) next.values(v);
      for (Index j = 0; j < columns; j += kLanes) solve<Output>(reads_.from(0, j), values.from(0, column + j));
      product(panel, Transposed{chunk_.keys_queries}, reads_, {task_.head_dim, kChunk, columns},
              Scaled{panel, chunk_.whole_decay()});
    }
  }

  // Forward substitution on one vector of columns. Each value gives way to its output or its error, and each key's read
  // to its update, decayed to the chunk's end.
  template <bool Output>
  void solve(Rows reads, Rows values) const {
    Floats updates[kChunk];
    FAC_UNROLL
    for (int i = 0; i < kChunk; ++i) updates[i] = load(values[i]) - chunk_.from_start[i] * load(reads[i]);
    FAC_UNROLL
    for (int j = 0; j < kChunk; ++j) {
      if (!Output) store(values[j], updates[j]);
      updates[j] *= chunk_.beta[j];
      store(reads[j], updates[j] * chunk_.to_end(j));
      FAC_UNROLL
      for (int i = j + 1; i < kChunk; ++i) updates[i] -= chunk_.overlap(i, j) * updates[j];
    }
    if (!Output) return;
    FAC_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      Floats out = chunk_.from_start[i] * load(reads[kChunk + i]);
      FAC_UNROLL
      for (int j = 0; j <= i; ++j) out += chunk_.score(i, j) * updates[j];
      store(values[i], out);
    }
  }

  const DeltaTask& task_;
  const Rows state_, values_;
  const Rows reads_;  // of one panel of the incoming state: by the keys, then by the queries
  DeltaChunk chunk_;
};

}  // namespace fac::FAC_ISA
