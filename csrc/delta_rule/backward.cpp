// The gated delta rule's backward pass: cutting it into tasks.
//
// A task is one key head of one piece of a sequence. Where pieces meet, two scans first find the state and its
// gradient. They do the very arithmetic that one task would, so the bits do not depend on the cuts.
#include <memory>

#include "delta_rule/gradients.h"
#include "runtime/entries.h"
#include "runtime/threads.h"

namespace fac::FAC_ISA {
namespace {

class DeltaBackward {
 public:
  DeltaBackward(const DeltaProblem& problem, int threads) : problem_(problem), threads_(threads) {}

  void run() {
    const Index scans = 2 * pieces_.before_first_cuts.size() * problem_.heads();
    if (scans) {
      const Index slice = slice_width(problem_, threads_ / scans), slices = ceil_div(problem_.head_dim_v(), slice);
      parallel_for(scans * slices, threads_, [&](Index i) {
        const Index scan = i / slices / 2;
        const Piece& first = pieces_.before_first_cuts[scan / problem_.heads()];
        const DeltaTask task{problem_, first.sequence, scan % problem_.heads(), i % slices * slice, slice};
        i / slices % 2 ? find_states(task, first.cut) : find_state_gradients(task, first.cut);
      });
    }
    const Index heads_k = problem_.heads_k();
    parallel_for(pieces_.all.size() * heads_k, threads_,
                 [&](Index i) { differentiate(pieces_.all[i / heads_k], i % heads_k); });
  }

 private:
  Rows state_at(Index cut, const DeltaTask& task) const {
    return Rows{at_cuts_.get() + 2 * (cut * problem_.heads() + task.head) * depth_ * width_, width_};
  }
  Rows dstate_at(Index cut, const DeltaTask& task) const { return {state_at(cut, task)[depth_], depth_}; }

  void find_states(const DeltaTask& task, Index first_cut) const {
    Scratch scratch;
    DeltaScan scan(task, scratch);
    task.load_state(problem_.initial_state, scan.state(), depth_);
    for (Index cut = first_cut, token = 0; token + pieces_.length < task.seqlen; ++cut) {
      for (const Index end = token + pieces_.length; token < end; token += kChunk) scan.advance(token);
      copy_into(state_at(cut, task).from(0, task.first_column), scan.state(), depth_, task.width);
    }
  }

  void find_state_gradients(const DeltaTask& task, Index first_cut) const {
    Scratch scratch;
    DeltaReverseScan reverse(task, scratch);
    DeltaChunk chunk;
    chunk.allocate(scratch, depth_);
    load_dfinal_state(task, reverse.dstate, Rows::take(scratch, depth_, task.width));
    for (Index token = round_down(task.seqlen - 1, kChunk); token >= pieces_.length; token -= kChunk) {
      chunk.read(task, token);
      ChunkFetcher{task, token - kChunk}.inputs();
      reverse.solve(chunk);
      reverse.retreat(chunk);
      if (token % pieces_.length) continue;
      const Rows dstate = dstate_at(first_cut + token / pieces_.length - 1, task);
      copy_into(dstate.from(task.first_column), reverse.dstate, task.width, depth_);
    }
  }

  void load_dfinal_state(const DeltaTask& task, Rows transposed, Rows spare) const {
    task.load_state(problem_.dfinal_state, spare, depth_);
    transpose_into(transposed, spare, depth_, task.width);
  }

  void differentiate(const Piece& piece, Index head_k) const {
    const Index group = problem_.heads() / problem_.heads_k();
    Scratch scratch;
    DeltaTask task{problem_, piece.sequence, head_k * group};
    DeltaGradients gradients(task, piece.tokens, scratch);
    const Rows state = gradients.scan.state(), dstate = gradients.reverse.dstate;
    for (; task.head < (head_k + 1) * group; ++task.head) {
      if (piece.tokens.end == task.seqlen) {
        load_dfinal_state(task, dstate, state);
      } else {
        copy_into(dstate, dstate_at(piece.cut, task), width_, depth_);
      }
      if (piece.tokens.first == 0) {
        task.load_state(problem_.initial_state, state, depth_);
      } else {
        copy_into(state, state_at(piece.cut - 1, task), depth_, width_);
      }
      gradients.run();
      if (piece.tokens.first == 0 && problem_.dinitial_state) {
        transpose_into(state, dstate, width_, depth_);
        task.store_state(problem_.dinitial_state, state);
      }
    }
  }

  const DeltaProblem& problem_;
  const int threads_;
  const Index depth_ = round_up(problem_.head_dim(), kLanes), width_ = round_up(problem_.head_dim_v(), kLanes);
  const Pieces pieces_{problem_, threads_};
  // For each cut and head, the state and then its transposed gradient.
  const std::unique_ptr<float[]> at_cuts_{new float[2 * pieces_.cuts * problem_.heads() * depth_ * width_]};
};

}  // namespace

void delta_rule_backward(const DeltaProblem& problem, int threads) {
  DeltaBackward(problem, useful_threads(problem, threads)).run();
}

}  // namespace fac::FAC_ISA
