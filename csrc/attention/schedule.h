// Cutting the forward pass into tasks for the threads.
//
// What changes a row's rounding depends on its own sequence alone: whether its keys are read in place, and where they
// are divided into parts. The batch and the number of threads decide only which rows and parts make up a task.
#pragma once

#include "attention/problem.h"

namespace fac {

// The rows that go through the products together.
constexpr Index kBlockRows = 48;

// With more rows to a key, packing it pays.
constexpr Index kMostDirectRows = 16;

struct Task {
  Index sequence;
  Range heads_k, queries, keys;  // only a direct task can have several key heads
  bool direct;                   // so few rows meet each key that it is read in place, and not packed first
  double cost;                   // in multiply-adds, roughly
  Index parts = 1;               // of the keys. Each gives partial results, which are merged in order
  Index partial = -1;            // where this task's rows start among the partial results, if it is such a part

  FAC_INLINE Index rows(const Problem& problem) const { return heads_k.size() * queries.size() * problem.group(); }
  Task part(Index index, Index partial) const;
};

struct ForwardSchedule {
  std::vector<Task> tasks;   // the most expensive first
  std::vector<Task> shared;  // those whose parts are tasks of their own. Part i starts at partial + i * rows
  Index partial_rows = 0;
  int threads = 1;
};

// `direct_rows` is the most rows per key for which reading in place pays, or 0 if it cannot be done.
ForwardSchedule schedule_forward(const Problem& problem, Index direct_rows, int threads);

// Of these queries under one key head, in multiply-adds.
double cost_of(const Problem& problem, const Sequence& sequence, Range queries);
double total_cost(const Problem& problem);

// Below this cost, waking a thread takes longer than the work.
constexpr double kLeastParallelCost = 6e5;

// Each (sequence, key head) deals its chunks of queries, and its tiles of keys, into `parts` hands. In round r, hand i
// of the queries meets hand (i + r) % parts of the keys. No two tasks of a round add to the same gradient, and nothing
// here depends on the number of threads, so the sums always come out in the same order.
struct BackwardTask {
  Index sequence, head_k, part, parts, chunk_queries;
  double cost;
};

struct BackwardSchedule {
  std::vector<BackwardTask> tasks;  // the dearest first
  Index rounds = 0;
  int threads = 1;
};

BackwardSchedule schedule_backward(const Problem& problem, int threads);

}  // namespace fac
