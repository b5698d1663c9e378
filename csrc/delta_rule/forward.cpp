// The gated delta rule's forward pass: cutting it into tasks, each of which takes the form that suits its length.
#include <numeric>

#include "delta_rule/chunks.h"
#include "delta_rule/steps.h"
#include "runtime/entries.h"

namespace fac::FAC_ISA {

void delta_rule(const DeltaProblem& problem, int threads) {
  constexpr Index kMostSteps = 6;             // more tokens are quicker as a chunk, even one that is mostly empty
  constexpr double kLeastParallelCost = 5e4;  // elements of the state, times tokens
  constexpr Index kRunsPerThread = 2;
  std::vector<Index> longest_first(problem.sequences());
  std::iota(longest_first.begin(), longest_first.end(), 0);
  std::stable_sort(longest_first.begin(), longest_first.end(),
                   [&](Index a, Index b) { return problem.seqlen(a) > problem.seqlen(b); });

  const Index heads = problem.heads(), columns = problem.head_dim_v(), longest = problem.seqlen(longest_first[0]);
  const double tokens = double(problem.q.shape[0]) * problem.q.shape[1];
  if (tokens * heads * problem.head_dim() * columns < kLeastParallelCost) threads = 1;
  // Each slice of a head's columns repeats the work on its keys, so there are only as many as keep the threads busy.
  const Index wanted = longest > kMostSteps ? Index(threads * longest / (tokens * heads)) : 1;
  const Index slice = round_up(ceil_div(columns, std::max<Index>(wanted, 1)), kPanel),
              slices = ceil_div(columns, slice);

  // In decoding, a thread takes several heads in a row, so that it can fetch ahead.
  const Index run =
      longest > kMostSteps ? 1 : std::clamp<Index>(problem.sequences() * heads / (kRunsPerThread * threads), 1, heads);
  const Index runs = ceil_div(heads, run);

  parallel_for(problem.sequences() * runs * slices, threads, [&](Index i) {
    const Index column = i % slices * slice, first = i / slices % runs * run, end = std::min(first + run, heads);
    for (Index head = first; head < end; ++head) {
      const DeltaTask task{problem, longest_first[i / slices / runs], head, column, std::min(slice, columns - column)};
      if (task.seqlen <= kMostSteps) {
        delta_rule_by_steps(task, head + 1 < end);
      } else {
        DeltaChunks(task).run();
      }
    }
  });
}

}  // namespace fac::FAC_ISA
