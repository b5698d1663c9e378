// Cutting a call into tasks for the threads.
#pragma once

#include "attention/problem.h"

namespace fac {

// The rows that go through the products together.
constexpr Index kBlockRows = 48;

// A task has several key heads only if it is direct and dense, and all its rows fit one block.
struct Task {
  Index sequence;
  Range heads_k, queries, keys;
  bool direct;         // so few rows meet each key that it is read in place, and not packed first
  double cost;         // in multiply-adds, roughly
  Index partial = -1;  // where this task's rows start among the partial results, if its keys are only a part
};

// A task whose keys were divided. Part i leaves its rows at task.partial + i * rows.
struct Split {
  Task task;
  Index parts;
};

struct ForwardSchedule {
  std::vector<Task> tasks;  // the dearest first
  std::vector<Split> splits;
  Index partial_rows = 0;
  int threads = 1;
};

// `direct_rows` is the most rows per key for which reading in place pays, or 0 if it cannot be done.
ForwardSchedule schedule_forward(const Problem& problem, Index direct_rows, int threads);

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
