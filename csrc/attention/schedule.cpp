#include "attention/schedule.h"

#include <cmath>
#include <map>
#include <numeric>

#include "attention/tiles.h"

namespace fac {
namespace {

constexpr double kRowsPerRead = 8;  // fetching a key costs about as much as this many rows' arithmetic on it
constexpr double kSharedPartCost = 3e5, kMostBatchCost = 2e6;
constexpr Index kTasksPerThread = 4;
constexpr Index kLeastRows = 96, kMostDirectTaskRows = 256;
constexpr Index kFewKeys = 256, kMostRowsOfFewKeys = 384;
constexpr Index kMostParts = 128, kMostDividedRows = 256;

// Parts meet at multiples of this. The packed products' tiles do too.
Index part_step(bool direct) { return direct ? 128 : kMostTileKeys; }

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
  task.partial = schedule.partial_rows, task.whole = schedule.shared.size();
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
    heads = std::clamp<double>(1.1 * share / (part_cost * step / all.size()) + 0.5, 1, most_heads);
  } else if (!direct) {
    // The next head lies beside this one, and can be prefetched. With few keys, that traffic is much of the work.
    const Index tasks = few_keys ? kTasksPerThread : 4 * kTasksPerThread;
    heads = std::clamp<double>(share / tasks / (part_cost * step / all.size()), 1, parts > 1 ? 1 : heads_k);
  }
  heads = ceil_div(heads_k, ceil_div(heads_k, heads));

  for (Index head = 0; head < heads_k; head += heads) {
    for (Index first = 0; first < all.end; first += step) {
      const Range task_heads{head, std::min(head + heads, heads_k)}, queries = all.within({first, first + step});
      const Range keys = parts > 1 ? problem.seen_keys(sequence, all) : keys_of(problem, sequence, queries, direct);
      const double cost = cost_of(problem, sequence, queries) * task_heads.size();
      // Sharing the parts evens out the threads' work. But a thread that takes them all needs no memory for their
      // results, and fetches none from another core.
      const bool shared = cost * 16 > share && (2 * cost > share || cost / 4 > share / cost * parts * kSharedPartCost);
      add(schedule, problem, {index, task_heads, queries, keys, direct, cost, parts}, shared);
    }
  }
}

// The page in which the sequence's first tile ends, if it could share that tile with other sequences, or else -1.
Index family_of(const Problem& problem, Index index, Index direct_rows) {
  const Sequence& sequence = problem.sequences[index];
  const bool may_join = problem.block_table && !problem.sparse() && sequence.seqlen_q && !sequence.k_start &&
                        sequence.seqlen_k >= kFewKeys && is_direct(problem, sequence, direct_rows);
  return may_join ? problem.block_table.integer(0, 0, sequence.k_row, (kFewKeys - 1) / problem.k.shape[1]) : -1;
}

Index common_keys(const Problem& problem, const Sequence& one, const Sequence& other) {
  const Index page_size = problem.k.shape[1], most = std::min(one.seqlen_k, other.seqlen_k);
  const auto page = [&](const Sequence& of, Index column) {
    return problem.block_table.integer(0, 0, of.k_row, column);
  };
  Index column = 0;
  while (column * page_size < most && page(one, column) == page(other, column)) ++column;
  return std::min(column * page_size, most);
}

// Joins each of the tasks from `first` on to an earlier one that has much the same keys, up to a cost.
void join(ForwardSchedule& schedule, const Problem& problem, Index first, double most_cost) {
  std::vector<Task>& tasks = schedule.tasks;
  const auto earlier = [](const Task& a, const Task& b) { return a.keys.first < b.keys.first; };
  std::stable_sort(tasks.begin() + first, tasks.end(), earlier);
  Index last = first;
  for (Index i = first + 1, rows = tasks[first].rows(problem); i < Index(tasks.size()); ++i) {
    Task &leader = tasks[last], task = tasks[i];
    const Index end = std::min({leader.keys.first + leader.keys.size() / 2, leader.common_keys, task.common_keys});
    rows += task.rows(problem);
    if (task.keys.first < end && leader.cost + task.cost <= most_cost && rows <= kMostDirectTaskRows) {
      task.joined = leader.joined;
      leader.joined = &schedule.joined.emplace_front(task);
      leader.cost += task.cost;
    } else {
      tasks[++last] = task, rows = task.rows(problem);
    }
  }
  tasks.resize(last + 1);
}

// Each sequence has the parts and tiles that it would have alone.
void add_family(ForwardSchedule& schedule, const Problem& problem, const std::vector<Index>& family, double share) {
  std::vector<Task> members;
  double part_cost = 0, rows = 0;
  for (const Index index : family) {
    const Sequence& sequence = problem.sequences[index];
    const Range all{0, sequence.seqlen_q};
    Task& task = members.emplace_back(Task{index,
                                           {},
                                           all,
                                           problem.seen_keys(sequence, all),
                                           true,
                                           cost_of(problem, sequence, all),
                                           parts_of(problem, sequence, true)});
    task.common_keys = common_keys(problem, problem.sequences[family[0]], sequence);
    part_cost += task.cost / task.parts, rows += all.size() * problem.group();
  }
  const Index heads_k = problem.heads_k();
  const double fitting = heads_are_adjacent(problem) ? std::min(share / 2 / part_cost, kMostDirectTaskRows / rows) : 1;
  const Index heads = ceil_div(heads_k, ceil_div(heads_k, std::clamp<double>(fitting, 1, heads_k)));
  for (Index head = 0; head < heads_k; head += heads) {
    const Index first = schedule.tasks.size();
    for (Task task : members) {
      task.heads_k = {head, std::min(head + heads, heads_k)};
      task.cost *= task.heads_k.size();
      add(schedule, problem, task, true);
    }
    join(schedule, problem, first, share);
  }
}

}  // namespace

Task Task::part(Index index, Index first_partial) const {
  const Index step = part_step(direct), first = keys.first / step, steps = ceil_div(keys.end, step) - first;
  const auto boundary = [&](Index i) { return (first + ceil_div(steps * i, parts)) * step; };
  Task task = *this;
  task.keys = keys.within({boundary(index), boundary(index + 1)});
  task.cost /= parts, task.parts = 1, task.partial = first_partial;
  return task;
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
  schedule.tasks.reserve(problem.sequences.size() + 2 * threads);
  std::map<Index, std::vector<Index>> families;
  for (Index index = 0, count = problem.sequences.size(); index < count; ++index) {
    if (const Index family = count > 1 ? family_of(problem, index, direct_rows) : -1; family >= 0) {
      families[family].push_back(index);
    } else if (problem.sequences[index].seqlen_q) {
      add_sequence(schedule, problem, index, direct_rows, share);
    }
  }
  for (const auto& [page, family] : families) {
    family.size() > 1 ? add_family(schedule, problem, family, share)
                      : add_sequence(schedule, problem, family[0], direct_rows, share);
  }
  const auto costlier = [](const Task& a, const Task& b) { return a.cost > b.cost; };
  if (schedule.threads > 1 && !std::is_sorted(schedule.tasks.begin(), schedule.tasks.end(), costlier)) {
    std::stable_sort(schedule.tasks.begin(), schedule.tasks.end(), costlier);
  }
  if (const Index count = schedule.tasks.size()) {
    const Index together = std::max(1.0, std::min(kMostBatchCost, share / kTasksPerThread) / schedule.tasks[0].cost);
    schedule.batches = std::min(count, round_up(ceil_div(count, together), schedule.threads));
  }
  return schedule;
}

}  // namespace fac
