#include "delta_rule/schedule.h"

#include <algorithm>
#include <numeric>

namespace fac {

int useful_threads(const DeltaProblem& problem, int threads) {
  constexpr double kLeastParallelCost = 5e4;  // elements of the state, times tokens
  const double cost = double(problem.tokens()) * problem.heads() * problem.head_dim() * problem.head_dim_v();
  return cost < kLeastParallelCost ? 1 : threads;
}

std::vector<Index> longest_first(const DeltaProblem& problem) {
  std::vector<Index> order(problem.sequences());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](Index a, Index b) { return problem.seqlen(a) > problem.seqlen(b); });
  return order;
}

Pieces::~Pieces() = default;

Pieces::Pieces(const DeltaProblem& problem, int threads) {
  constexpr double kCostOfCutting = 1.6;  // the work on a sequence that is cut, against that on a whole one
  constexpr Index kPiecesPerThread = 4;
  const Index share = ceil_div(problem.tokens() * problem.heads_k(), threads);
  length = std::max(kSegment, round_up(share / kPiecesPerThread, kSegment));
  for (const Index sequence : longest_first(problem)) {
    const Index seqlen = problem.seqlen(sequence);
    Index first = 0;
    for (; seqlen > kCostOfCutting * share && first + length < seqlen; first += length) {
      all.push_back({sequence, {first, first + length}, cuts++});
      if (first == 0) before_first_cuts.push_back(all.back());
    }
    all.push_back({sequence, {first, seqlen}, cuts});
  }
}

}  // namespace fac
