// The gated delta rule's forward pass: cutting it into tasks, each of which takes the form that suits its length.
#include "delta_rule/scan.h"
#include "delta_rule/steps.h"
#include "runtime/entries.h"
#include "runtime/threads.h"

namespace fac::FAC_ISA {
namespace {

void delta_rule_by_chunks(const DeltaTask& task) {
  Scratch scratch;
  DeltaScan scan(task, scratch);
  task.load_state(task.problem.initial_state, scan.state(), task.head_dim);
  for (Index first = 0; first < task.seqlen; first += kChunk) scan.advance_with_output(first);
  task.store_state(task.problem.final_state, scan.state());
}

}  // namespace

void delta_rule(const DeltaProblem& problem, int threads) {
  constexpr Index kMostSteps = 6;  // more tokens are quicker as a chunk, even one that is mostly empty
  constexpr Index kRunsPerThread = 2;
  threads = useful_threads(problem, threads);
  const std::vector<Index> sequences = longest_first(problem);
  const Index heads = problem.heads(), longest = problem.seqlen(sequences[0]);
  const bool decodes = longest <= kMostSteps;
  const Index slice = slice_width(problem, decodes ? 1 : threads * longest / (problem.tokens() * heads));
  const Index slices = ceil_div(problem.head_dim_v(), slice);

  // In decoding, a thread takes several heads in a row, so that it can fetch ahead.
  const Index run = decodes ? std::clamp<Index>(problem.sequences() * heads / (kRunsPerThread * threads), 1, heads) : 1;
  const Index runs = ceil_div(heads, run);

  parallel_for(problem.sequences() * runs * slices, threads, [&](Index i) {
    const Index first = i / slices % runs * run, end = std::min(first + run, heads);
    for (Index head = first; head < end; ++head) {
      const DeltaTask task{problem, sequences[i / slices / runs], head, i % slices * slice, slice};
      task.seqlen <= kMostSteps ? delta_rule_by_steps(task, head + 1 < end) : delta_rule_by_chunks(task);
    }
  });
}

}  // namespace fac::FAC_ISA
