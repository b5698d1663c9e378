// Carries the gradient of a state back through a sequence, a chunk at a time. That needs no state and no values.
//
// The backward pass holds states transposed, since most of its products sum over their columns.
#pragma once

#include "delta_rule/chunk.h"

namespace fac::FAC_ISA {

class DeltaReverseScan {
 public:
  DeltaReverseScan(const DeltaTask& task, Scratch& scratch)
      : dstate(Rows::take(scratch, task.width, task.depth)),
        dv_dout(Rows::take(scratch, 2 * kChunk, task.width)),
        dreads(Rows::take(scratch, 2 * kChunk, task.width)),
        dupdates(Rows::take(scratch, kChunk, task.width)),
        task_(task),
        transposed_dupdates_(Rows::take(scratch, task.width, kChunk)) {}

  const Rows dstate;  // (width, depth), of the state that leaves the next chunk to be taken

  // What `solve` finds for a chunk.
  const Rows dv_dout;   // dout is scaled
  const Rows dreads;    // of the products of the keys, then of the queries, with the incoming state
  const Rows dupdates;  // through everything later, in this chunk too

  void solve(const DeltaChunk& chunk) {
    const Tensor& dout = task_.problem.dout;
    load_tokens(dout, task_.value_at(dout, chunk.first), chunk.count, task_.columns, dv_dout.from(kChunk));
    ChunkFetcher{task_, chunk.first - kChunk}.values(dout);
    product(transposed_dupdates_, dstate, chunk.transposed_keys, {task_.width, task_.head_dim, kChunk});
    transpose_into(dupdates, transposed_dupdates_, task_.width, kChunk);
    for (Index column = 0; column < task_.width; column += kLanes) substitute(chunk, column);
  }

  // After `solve`, makes dstate that of the state that enters the chunk.
  void retreat(const DeltaChunk& chunk) {
    product(dstate, Transposed{dreads}, chunk.keys_queries, {task_.width, 2 * kChunk, task_.depth},
            Scaled{dstate, chunk.whole_decay()});
  }

 private:
  // Back substitution on one vector of columns.
  void substitute(const DeltaChunk& chunk, Index column) const {
    const Rows rows = dupdates.from(0, column), inputs = dv_dout.from(0, column), reads = dreads.from(0, column);
    const float scale = task_.problem.scale;
    Floats sums[kChunk];
    FAC_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      const Floats dout = load(inputs[kChunk + i]) * scale;
      store(inputs[kChunk + i], dout);
      store(reads[kChunk + i], dout * chunk.from_start[i]);
      sums[i] = load(rows[i]) * chunk.to_end(i);
      FAC_UNROLL
      for (int j = 0; j <= i; ++j) sums[j] += chunk.score(i, j) * dout;
    }
    FAC_UNROLL
    for (int i = kChunk - 1; i >= 0; --i) {
      const Floats dv = sums[i] * chunk.beta[i];
      store(rows[i], sums[i]);
      store(inputs[i], dv);
      store(reads[i], dv * -chunk.from_start[i]);
      FAC_UNROLL
      for (int j = 0; j < i; ++j) sums[j] -= chunk.overlap(i, j) * dv;
    }
  }

  const DeltaTask& task_;
  const Rows transposed_dupdates_;
};

}  // namespace fac::FAC_ISA
