// The gradients of one value head's tokens, over a run of whole segments.
//
// A chunk's gradients need the state that enters it, and they are found from the last chunk to the first. So a scan
// first keeps the state at the start of each segment, and every token's error. From those, one product for each chunk
// restores a segment's states when its turn comes.
#pragma once

#include "delta_rule/reverse_scan.h"
#include "delta_rule/scan.h"

namespace fac::FAC_ISA {

class DeltaGradients {
 public:
  // The task may move on to other heads of the same sequence.
  DeltaGradients(const DeltaTask& task, Range tokens, Scratch& scratch)
      : scan(task, scratch),
        reverse(task, scratch),
        task_(task),
        first_(tokens.first),
        end_(tokens.end),
        scratch_(scratch) {
    for (DeltaChunk& chunk : chunks_) chunk.allocate(scratch, depth_);
  }

  // The caller sets the state before the tokens, and the gradient of that after them. `run` takes each to the other
  // end.
  DeltaScan scan;
  DeltaReverseScan reverse;

  // Writes dv, dg and dbeta. The last head of a group writes dq and dk.
  void run() {
    for (Index token = first_; token < end_; token += kChunk) {
      if ((token - first_) % kSegment == 0) transpose_into(checkpoint(token), scan.state(), depth_, width_);
      scan.advance_with_errors(token, errors_of(token));
    }
    for (Index token = first_ + round_up(end_ - first_, kSegment); (token -= kSegment) >= first_;) {
      const int count = ceil_div(std::min(kSegment, end_ - token), kChunk);
      const auto state = [&](int n) { return n ? states_.from((n - 1) * width_) : checkpoint(token); };
      for (int n = 0; n < count; ++n) {
        chunks_[n].read(task_, token + n * kChunk);
        if (n + 1 < count) replay(chunks_[n], state(n), state(n + 1));
      }
      for (int n = count - 1; n >= 0; --n) differentiate(chunks_[n], state(n));
    }
  }

 private:
  Rows checkpoint(Index token) const { return checkpoints_.from((token - first_) / kSegment * width_); }
  Rows errors_of(Index token) const { return errors_.from(token - first_); }

  void replay(const DeltaChunk& chunk, Rows state, Rows next) {
    const Rows errors = errors_of(chunk.first);
    for (int i = 0; i < kChunk; ++i) set_scaled(updates_[i], errors[i], width_, chunk.beta[i] * chunk.to_end(i));
    product(next, Transposed{updates_}, chunk.keys_queries, {width_, kChunk, depth_},
            Scaled{state, chunk.whole_decay()});
  }

  void differentiate(const DeltaChunk& chunk, Rows state) {
    const Rows errors = errors_of(chunk.first), tokens = chunk.keys_queries, dpairs{dpairs_[0], kChunk};
    const ChunkFetcher results{task_, chunk.first}, earlier{task_, chunk.first - kSegment};
    earlier.inputs();
    reverse.solve(chunk);
    for (int i = 0; i < kChunk; ++i) set_scaled(updates_[i], errors[i], width_, chunk.beta[i]);
    transpose_into(transposed_updates_, updates_, kChunk, width_);
    product(dpairs, reverse.dv_dout, transposed_updates_, {2 * kChunk, width_, kChunk});
    results.values(problem_.dv), results.gates(problem_.dg), results.gates(problem_.dbeta);
    product(dk_dq_, reverse.dreads, state, {2 * kChunk, width_, depth_});
    product(dk_written_, updates_, reverse.dstate, {kChunk, width_, depth_});
    store_dg(chunk, state);

    for (int i = 0; i < kChunk; ++i) {
      add_scaled(dk_dq_[i], dk_written_[i], depth_, chunk.to_end(i));
      for (int j = 0; j < kChunk; j += kLanes) {
        const Floats decay = load(chunk.decay[i] + j);
        store(dpairs[i] + j, lane_numbers() + j < i ? -load(dpairs[i] + j) * decay : Floats{});
        store(dpairs[kChunk + i] + j, load(dpairs[kChunk + i] + j) * decay);
      }
    }
    product(dk_dq_, dpairs, tokens, {2 * kChunk, kChunk, depth_}, Scaled{dk_dq_});
    product(dk_dq_, Transposed{dpairs}, tokens, {kChunk, 2 * kChunk, depth_}, Scaled{dk_dq_});
    results.keys(problem_.dk), results.keys(problem_.dq);
    reverse.retreat(chunk);

    for (int i = 0; i < chunk.count; ++i) {
      const Index token = chunk.first + i;
      store(task_.gate_at(problem_.dbeta, token), dot(reverse.dupdates[i], errors[i], width_));
      store_row(problem_.dv, task_.value_at(problem_.dv, token), task_.columns, reverse.dv_dout[i], 1);
      finish_row(chunk, i, problem_.dk, token);
      finish_row(chunk, kChunk + i, problem_.dq, token);
    }
  }

  // g of token t gets the gradient of the logarithm of every decay that spans t. The shorter formula, a running sum of
  // q * dq - k * dk, would cancel under strong decay.
  void store_dg(const DeltaChunk& chunk, Rows state) const {
    const Rows keys = chunk.keys_queries, queries = keys.from(kChunk);
    float dg[kChunk] = {};
    for (int i = 0; i < kChunk; ++i) {
      // Of the decays that end at token i: from the incoming state, and then from each token before t.
      float sum = sum_of(dot_lanes(dk_dq_[i], keys[i], depth_) + dot_lanes(dk_dq_[kChunk + i], queries[i], depth_));
      for (int t = 0; t <= i; ++t) {
        dg[t] += sum;
        sum += dpairs_[kChunk + i][t] * chunk.score(i, t) - dpairs_[i][t] * chunk.overlap(i, t);
      }
    }
    // Of those that end at the outgoing state.
    Floats carried{};
    for (Index row = 0; row < width_; ++row) carried += dot_lanes(state[row], reverse.dstate[row], depth_);
    float sum = chunk.whole_decay() * sum_of(carried);
    for (int t = 0; t < chunk.count; ++t) {
      store(task_.gate_at(problem_.dg, chunk.first + t), dg[t] + sum);
      sum += chunk.to_end(t) * dot(dk_written_[t], keys[t], depth_);
    }
  }

  // Adds up a row of dk_dq_ over the group's heads, and takes it back through l2norm.
  void finish_row(const DeltaChunk& chunk, int row, const Tensor& x, Index token) const {
    float* const gradient = dk_dq_[row];
    if (group_ > 1) {
      float* const so_far = group_sums_[2 * (chunk.first - first_) + row];
      if (task_.head % group_ > 0) add_scaled(gradient, so_far, depth_);
      if (task_.head % group_ < group_ - 1) return void(std::copy_n(gradient, depth_, so_far));
    }
    const float* const unit = chunk.keys_queries[row];
    if (problem_.l2norm) add_scaled(gradient, unit, depth_, -dot(gradient, unit, depth_));
    store_row(x, task_.key_at(x, token), task_.head_dim, gradient, chunk.inverse_norms[row]);
  }

  const DeltaTask& task_;
  const Index first_, end_;
  Scratch& scratch_;
  const DeltaProblem& problem_ = task_.problem;
  const Index depth_ = task_.depth, width_ = task_.width, group_ = problem_.heads() / problem_.heads_k();
  const Index tokens_ = round_up(end_ - first_, kChunk);

  const Rows checkpoints_ = Rows::take(scratch_, ceil_div(tokens_, kSegment) * width_, depth_);
  const Rows errors_ = Rows::take(scratch_, tokens_, width_);
  const Rows group_sums_ = Rows::take(scratch_, group_ > 1 ? 2 * tokens_ : 0, depth_);

  // Of one segment.
  const Rows states_ = Rows::take(scratch_, (kSegmentChunks - 1) * width_, depth_);
  DeltaChunk chunks_[kSegmentChunks];

  // Of one chunk.
  const Rows updates_ = Rows::take(scratch_, kChunk, width_);
  const Rows transposed_updates_ = Rows::take(scratch_, width_, kChunk);
  const Rows dk_dq_ = Rows::take(scratch_, 2 * kChunk, depth_);
  const Rows dk_written_ = Rows::take(scratch_, kChunk, depth_);  // through the outgoing state, but for to_end
  alignas(64) float dpairs_[2 * kChunk][kChunk];                  // the keys' half starts with the opposite sign
};

}  // namespace fac::FAC_ISA
