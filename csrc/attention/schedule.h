// Cutting the forward pass into tasks for the threads.
//
// What changes a row's rounding depends on its own sequence alone: whether its keys are read in place, and where they
// are divided into parts. The batch and the number of threads decide only which rows and parts make up a task.
#pragma once

#include <forward_list>

#include "attention/problem.h"

namespace fac {

// With more rows to a key, packing it pays, unless the keys are a long cache.
constexpr Index kMostDirectRows = 16;

struct Task {
  Index sequence;
  Range heads_k, queries, keys;
  bool direct;           // so few rows meet each key that it is read in place, and not packed first
  double cost;           // in multiply-adds, roughly
  Index parts = 1;       // of the keys. Each gives partial results, which are merged in order
  Index partial = -1;    // where this task's rows start among the partial results, if it is such a part
  Index whole = -1;      // the place of its whole among the shared tasks, if the threads share those parts
  bool careful = false;  // see TileWalk
  // A direct task can lead others, with the same heads. Their sequences' first keys lie in the same pages.
  const Task* joined = nullptr;
  Index common_keys = 0;

  FAC_INLINE Index rows(const Problem& problem) const { return heads_k.size() * queries.size() * problem.group(); }
  Task part(Index index, Index partial) const;
};

struct ForwardSchedule {
  ForwardSchedule() = default;
  ForwardSchedule(ForwardSchedule&&) = default;
  ~ForwardSchedule();  // not inline, so that no instruction set has a copy

  std::vector<Task> tasks;   // the most expensive first
  std::vector<Task> shared;  // those whose parts are tasks of their own. Part i starts at partial + i * rows
  std::forward_list<Task> joined;
  Index partial_rows = 0;
  Index batches = 0;  // of consecutive tasks. A thread claims one at a time, and each claim waits for another core
  int threads = 1;
};

// `direct_rows` is the most rows per key for which reading in place pays, or 0 if it cannot be done.
ForwardSchedule schedule_forward(const Problem& problem, Index direct_rows, int threads);

// Of these queries or sequences under one key head, in multiply-adds.
double cost_of(const Problem& problem, const Sequence& sequence, Range queries);
double total_cost(const Problem& problem, Range sequences);

// Below this cost, waking a thread takes longer than the work.
constexpr double kLeastParallelCost = 6e5;

}  // namespace fac
