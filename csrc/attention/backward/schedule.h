// Cutting the backward pass into tasks, so that no bit of a gradient depends on the batch or on the threads.
//
// Under each key head, a sequence is a grid of cells: chunks of queries by parts of the keys. The grid depends on the
// sequence alone. Each cell's sums start from zero. They are added to dq from the first part to the last, and to dk and
// dv from the last chunk to the first. A task takes whole grids, one chunk or one cell, as the threads need. Tasks that
// share a grid multiply at the same time, and take turns only to add, so each gradient needs just one fp32 copy.
#pragma once

#include <atomic>
#include <memory>

#include "attention/problem.h"

namespace fac {

constexpr Index kBackwardKeys = 128;  // in a tile

// The grids that may run at the same time: all of them, unless they add to the same part of dbias.
//
// Along the batch and the heads, a bias that is broadcast has a dbias with any number of copies, which the caller adds
// up. Sequences and key heads take those copies in turn, and a round has one grid for each copy.
struct Round {
  Range sequences, heads_k;
};

template <class Body>
FAC_INLINE void for_each_round(const Problem& problem, Body body) {
  const Range sequences{0, Index(problem.sequences.size())}, heads_k{0, problem.heads_k()};
  const Index batch = problem.dbias ? problem.dbias.shape[0] : sequences.end;
  const Index heads = problem.dbias && problem.attn_bias.shape[1] == 1 ? problem.dbias.shape[1] : heads_k.end;
  for (Index index = 0; index < sequences.end; index += batch) {
    for (Index head = 0; head < heads_k.end; head += heads)
      body(Round{sequences.within({index, index + batch}), heads_k.within({head, head + heads})});
  }
}

void fill_with_zeros(void* memory, Index bytes, int threads);

struct BackwardTask {
  Index sequence;
  Range heads_k, queries, keys;
  Index chunk_queries, part_keys;  // the size of a cell
  double cost;

  // The rest is for a task that shares its grid.
  Index key_sums = -1;    // the first of its grid's rows in the shared sums of dk and dv
  Index query_sums = -1;  // the first of its chunk's rows in the shared sums of dq, if other tasks share those too
  Index before_keys = -1, before_queries = -1;  // the tasks that add to each of those just before it
};

// Shared sums of dk and dv, to be written out once all tasks have finished.
struct SharedKeys {
  Index sequence, head_k;
  Range keys;
  Index key_sums;
};

class BackwardSchedule {
 public:
  // A row of the shared sums has this many floats.
  BackwardSchedule(const Problem& problem, Round round, int threads, Index key_floats, Index query_floats);
  ~BackwardSchedule();

  // Makes what the tasks share, before they run.
  void allocate();

  // A task reports the key below which it has added its dk and dv, and at last kFinished. It waits only for tasks that
  // come earlier in `tasks`, and those have started.
  static constexpr Index kFinished = PTRDIFF_MAX;
  void report(const BackwardTask& task, Index progress);
  void wait_for(Index task, Index progress) const;

  float* key_sums(Index row) const;
  float* query_sums(Index row) const;

  std::vector<BackwardTask> tasks;
  std::vector<SharedKeys> shared_keys;
  int threads;

 private:
  void add_shared_grid(const Problem& problem, BackwardTask grid, bool by_cell, std::vector<Index>& waves);
  void sort_tasks(const std::vector<Index>& waves);

  const Index key_floats_, query_floats_;
  Index key_rows_ = 0, query_rows_ = 0;
  std::unique_ptr<float[]> sums_;
  std::vector<std::atomic<Index>> progress_;
};

}  // namespace fac
