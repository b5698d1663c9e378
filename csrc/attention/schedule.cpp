#include "attention/schedule.h"

#include <cmath>
#include <numeric>

namespace fac {
namespace {

constexpr double kRowsPerRead = 8;  // fetching a key costs about as much as this many rows' arithmetic on it
constexpr Index kTasksPerThread = 4;
constexpr Index kLeastRows = 96, kMostDirectTaskRows = 256;
constexpr Index kFewKeys = 256, kMostRowsOfFewKeys = 384;
constexpr Index kMostParts = 128, kMostDividedRows = 256;

// Parts meet at multiples of this. The packed products' tiles do too.
Index part_step(bool direct) { return direct ? 128 : 256; }

double channels(const Problem& problem) { return problem.head_dim() + problem.head_dim_v(); }

// The keys that a typical query among these sees.
double keys_seen(const Problem& problem, const Sequence& sequence, Range queries) {
  Index keys = problem.visible_keys(sequence, (queries.first + queries.end) / 2).size();
  if (sequence.extents) {
    const auto add = [](Index sum, const Extent& extent) { return sum + extent.keys.size(); };
    keys = std::accumulate(sequence.extents + queries.first, sequence.extents + queries.end, Index{0}, add) /
           queries.size();
  }
  if (!problem.block_indices) return keys + 1;
  return std::min<double>(keys, double(problem.block_indices.shape[3]) * problem.block_k) + 1;
}

// Packing a tile of keys is shared among a task's rows, whose state must still stay in cache.
// Under block_indices only some of the rows meet each tile, so a task needs more of them.
Index most_rows(const Problem& problem) {
  return std::clamp<Index>((1 << 18) / channels(problem), kLeastRows, 1024) * (problem.block_indices ? 2 : 1);
}

// In the largest task that the sequence could have.
double rows_per_tile(const Problem& problem, const Sequence& sequence) {
  const Index queries = std::min(sequence.seqlen_q, ceil_div(most_rows(problem), problem.group()));
  if (problem.block_mask) {
    const bool per_query_head = problem.block_mask.shape[1] > problem.heads_k();
    return std::min(queries, problem.block_q) * (per_query_head ? 1 : problem.group());
  }
  if (!problem.block_indices) return queries * problem.group();
  if (problem.gathers(sequence)) return problem.group();
  const Range all{0, sequence.seqlen_q};
  const double share = keys_seen(problem, sequence, all) / (problem.visible_keys(sequence, all.end / 2).size() + 1);
  return std::max(1.0, queries * share) * problem.group();
}

bool is_direct(const Problem& problem, const Sequence& sequence, Index direct_rows) {
  // A long cache comes from memory, which serves the direct order so much faster that it pays for more rows.
  const bool long_cache = !problem.sparse() && keys_seen(problem, sequence, {0, sequence.seqlen_q}) > kFewKeys + 1;
  // Very few keys are packed so quickly that half as many rows pay for it.
  const Index most = long_cache ? direct_rows : kMostDirectRows / (sequence.seqlen_k <= 64 ? 2 : 1);
  return rows_per_tile(problem, sequence) <= std::min(most, direct_rows);
}

// The queries of a task that should have at most about `rows` rows.
Index queries_per_task(const Problem& problem, Index length, Index rows) {
  const Index group = problem.group();
  if (problem.block_mask && problem.block_q * group <= rows) return round_down(rows / group, problem.block_q);
  return ceil_div(length, std::min(length, ceil_div(length * group, rows)));
}

// A sequence with few rows can keep many threads busy only if its keys are divided. A part is long enough that starting
// and merging it costs a few percent, and a power of two of them is shared evenly.
Index parts_of(const Problem& problem, const Sequence& sequence, bool direct) {
  const Range queries{0, sequence.seqlen_q}, keys = problem.seen_keys(sequence, queries);
  if (keys.size() <= part_step(direct) || queries.size() * problem.group() > kMostDividedRows) return 1;
  const Index most = std::min(kMostParts, keys.size() / part_step(direct));
  if (problem.num_splits > 1) return std::min(problem.num_splits, most);  // 1 is FA3's default, and would idle threads
  const double seen = keys_seen(problem, sequence, queries);
  const auto least_keys = [direct](Index parts) { return !direct ? 1024 : parts == 2 ? 384 : 768; };
  Index parts = 1;
  while (2 * parts <= most && seen >= 2 * parts * least_keys(2 * parts)) parts *= 2;
  return parts;
}

// A tile starts no earlier than its task, so a task whose queries follow the threads starts where a tile would.
Range keys_of(const Problem& problem, const Sequence& sequence, Range queries, bool direct) {
  const Range keys = problem.seen_keys(sequence, queries);
  if (direct) return keys;
  const Index tile_start = problem.sparse() ? 0 : round_down(keys.first, part_step(direct));
  return {std::max(tile_start, problem.first_seen(sequence)), keys.end};
}

// Where a token's heads lie side by side, memory is fastest for a task that reads them all.
bool heads_are_adjacent(const Problem& problem) {
  const auto adjacent = [](const Tensor& x) { return x.stride[2] == x.shape[3] * x.stride[3]; };
  return adjacent(problem.k) && adjacent(problem.v) && !problem.tiles_differ_by_head();
}

void add(ForwardSchedule& schedule, const Problem& problem, Task task, bool shared) {
  if (task.parts == 1 || !shared) return schedule.tasks.push_back(task);
  task.partial = schedule.partial_rows;
  schedule.shared.push_back(task);
  for (Index i = 0; i < task.parts; ++i, schedule.partial_rows += task.rows(problem)) {
    schedule.tasks.push_back(task.part(i, schedule.partial_rows));
  }
}

// `share` is the cost that falls to each thread.
void add_sequence(ForwardSchedule& schedule, const Problem& problem, Index index, Index direct_rows, double share) {
  const Sequence& sequence = problem.sequences[index];
  const Range all{0, sequence.seqlen_q};
  const Index rows = all.size() * problem.group(), heads_k = problem.heads_k();
  const bool direct = is_direct(problem, sequence, direct_rows);
  const Index parts = parts_of(problem, sequence, direct);
  const double part_cost = cost_of(problem, sequence, all) / parts;

  // The order in which a direct task visits a tile's keys depends on its queries, so the threads have no say in those.
  const Index pieces = std::max(1.0, std::ceil(part_cost * kTasksPerThread / share));
  const bool few_keys = sequence.seqlen_k <= kFewKeys;
  const Index most = few_keys ? std::min(kMostRowsOfFewKeys, most_rows(problem)) : most_rows(problem);
  const Index direct_task_rows = problem.gathers(sequence) ? kLeastRows / 3 : kLeastRows;  // leaves room for heads
  const Index task_rows = direct ? direct_task_rows : std::clamp(rows / pieces, kLeastRows, most);
  const Index step = queries_per_task(problem, all.size(), task_rows);
  Index heads = 1;
  if (direct && heads_are_adjacent(problem)) {
    const Index most_heads = std::max<Index>(1, kMostDirectTaskRows / (step * problem.group()));
    heads = std::clamp<double>(share / (part_cost * step / all.size()) + 0.5, 1, most_heads);
  } else if (!direct && few_keys) {  // the queries and outputs are then most of the traffic
    heads = std::clamp<double>(share / kTasksPerThread / (part_cost * step / all.size()), 1, heads_k);
  }
  heads = ceil_div(heads_k, ceil_div(heads_k, heads));

  for (Index head = 0; head < heads_k; head += heads) {
    for (Index first = 0; first < all.end; first += step) {
      const Range task_heads{head, std::min(head + heads, heads_k)}, queries = all.within({first, first + step});
      const Range keys = parts > 1 ? problem.seen_keys(sequence, all) : keys_of(problem, sequence, queries, direct);
      const double cost = cost_of(problem, sequence, queries) * task_heads.size();
      // A thread that takes every part of a task needs no memory for their partial results.
      add(schedule, problem, {index, task_heads, queries, keys, direct, cost, parts}, cost * 16 > share);
    }
  }
}

}  // namespace

Task Task::part(Index index, Index first_partial) const {
  const Index step = part_step(direct), first = keys.first / step, steps = ceil_div(keys.end, step) - first;
  const auto boundary = [&](Index i) { return (first + ceil_div(steps * i, parts)) * step; };
  return {sequence, heads_k,      queries, keys.within({boundary(index), boundary(index + 1)}),
          direct,   cost / parts, 1,       first_partial};
}

double cost_of(const Problem& problem, const Sequence& sequence, Range queries) {
  return (queries.size() * problem.group() + kRowsPerRead) * keys_seen(problem, sequence, queries) * channels(problem);
}

double total_cost(const Problem& problem, Range sequences) {
  double cost = 0;
  for (Index index = sequences.first; index < sequences.end; ++index) {
    const Sequence& sequence = problem.sequences[index];
    if (sequence.seqlen_q) cost += cost_of(problem, sequence, {0, sequence.seqlen_q});
  }
  return cost;
}

ForwardSchedule::~ForwardSchedule() = default;

ForwardSchedule schedule_forward(const Problem& problem, Index direct_rows, int threads) {
  ForwardSchedule schedule;
  const double total = total_cost(problem, {0, Index(problem.sequences.size())}) * problem.heads_k();
  schedule.threads = total < kLeastParallelCost ? 1 : threads;
  const double share = schedule.threads > 1 ? total / threads : HUGE_VAL;
  for (Index index = 0; index < Index(problem.sequences.size()); ++index) {
    if (problem.sequences[index].seqlen_q) add_sequence(schedule, problem, index, direct_rows, share);
  }
  const auto costlier = [](const Task& a, const Task& b) { return a.cost > b.cost; };
  if (schedule.threads > 1 && !std::is_sorted(schedule.tasks.begin(), schedule.tasks.end(), costlier)) {
    std::stable_sort(schedule.tasks.begin(), schedule.tasks.end(), costlier);
  }
  return schedule;
}

}  // namespace fac
