// The order of the delta rule's tasks, and where the backward pass cuts sequences.
#pragma once

#include "delta_rule/problem.h"

namespace fac {

constexpr int kChunk = 16;
constexpr int kSegmentChunks = 8;  // the backward pass holds this many states at once, and they should fit in L2
constexpr Index kSegment = kSegmentChunks * kChunk;

// 1 if the call is too small to repay waking other threads.
int useful_threads(const DeltaProblem& problem, int threads);

std::vector<Index> longest_first(const DeltaProblem& problem);

struct Piece {
  Index sequence;
  Range tokens;
  Index cut;  // the number of the cut at its end, if the sequence goes on. The cut before that one is at its start
};

// A sequence is one piece, unless it would keep a thread busy long after the others.
struct Pieces {
  Pieces(const DeltaProblem& problem, int threads);
  ~Pieces();  // not inline, so that no instruction set has a copy

  Index length;  // from cut to cut, in whole segments
  Index cuts = 0;
  std::vector<Piece> all;
  std::vector<Piece> before_first_cuts;  // one for each sequence that is cut
};

}  // namespace fac
