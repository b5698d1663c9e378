#include "attention/schedule.h"

#include <cmath>

namespace fac {
namespace {

constexpr double kLeastParallelCost = 6e5;  // below this, waking a thread takes longer than the work
constexpr double kRowsPerRead = 8;          // fetching a key costs about as much as this many rows' arithmetic on it
constexpr Index kTasksPerThread = 4;
constexpr Index kLeastSplitKeys = 256, kMostSplits = 128, kMostSplitRows = 256;
constexpr Index kLeastRows = 96;

double channels(const Problem& problem) { return problem.head_dim() + problem.head_dim_v(); }

// The keys that a typical query among these sees.
double keys_seen(const Problem& problem, const Sequence& sequence, Range queries) {
  const Index keys = problem.visible_keys(sequence, (queries.first + queries.end) / 2).size();
  if (!problem.block_indices) return keys + 1;
  return std::min<double>(keys, double(problem.block_indices.shape[3]) * problem.block_k) + 1;
}

double cost_of(const Problem& problem, const Sequence& sequence, Range queries, Index heads_k) {
  const double rows = queries.size() * problem.group() + kRowsPerRead;
  return heads_k * rows * keys_seen(problem, sequence, queries) * channels(problem);
}

double total_cost(const Problem& problem) {
  double cost = 0;
  for (const Sequence& sequence : problem.sequences) {
    cost += cost_of(problem, sequence, {0, sequence.seqlen_q}, problem.heads_k());
  }
  return cost;
}

// Packing a tile of keys is shared among a task's rows, whose state must still stay in cache.
// Under block_indices only some of the rows meet each tile, so a task needs more of them.
Index most_rows(const Problem& problem) {
  return std::clamp<Index>((1 << 18) / channels(problem), kLeastRows, 1024) * (problem.block_indices ? 2 : 1);
}

double rows_per_tile(const Problem& problem, const Sequence& sequence, Index queries) {
  if (problem.block_mask) {
    const bool per_query_head = problem.block_mask.shape[1] > problem.heads_k();
    return std::min(queries, problem.block_q) * (per_query_head ? 1 : problem.group());
  }
  if (!problem.block_indices) return queries * problem.group();
  const Range all{0, sequence.seqlen_q};
  const double share = keys_seen(problem, sequence, all) / (problem.visible_keys(sequence, all.end / 2).size() + 1);
  return std::max(1.0, queries * share) * problem.group();
}

void add(ForwardSchedule& schedule, const Problem& problem, Task task, Index parts) {
  const Index step = round_up(ceil_div(task.keys.size(), std::min(parts, kMostSplits)), 64);
  if (parts <= 1 || step >= task.keys.size()) return schedule.tasks.push_back(task);
  task.partial = schedule.partial_rows;
  parts = ceil_div(task.keys.size(), step);
  schedule.splits.push_back({task, parts});
  for (Index first = task.keys.first; first < task.keys.end; first += step) {
    Task part = task;
    part.keys = task.keys.within({first, first + step});
    part.cost /= parts;
    part.partial = schedule.partial_rows;
    schedule.partial_rows += task.heads_k.size() * task.queries.size() * problem.group();
    schedule.tasks.push_back(part);
  }
}

template <class T>
void sort_by_cost(std::vector<T>& tasks) {
  std::stable_sort(tasks.begin(), tasks.end(), [](const T& a, const T& b) { return a.cost > b.cost; });
}

}  // namespace

ForwardSchedule schedule_forward(const Problem& problem, Index direct_rows, int threads) {
  ForwardSchedule schedule;
  const double total = total_cost(problem);
  schedule.threads = total < kLeastParallelCost ? 1 : threads;
  const double fair_cost = schedule.threads > 1 ? total / (threads * kTasksPerThread) : total;
  const bool splits_given = problem.num_splits > 1;  // 1 is FA3's default, and would leave threads idle
  const Index group = problem.group(), heads_k = problem.heads_k();
  // Where a token's heads lie side by side, a task that waits on memory takes as many of them as balance allows.
  const auto adjacent = [](const Tensor& x) { return x.stride[2] == x.shape[3] * x.stride[3]; };
  const bool heads_adjacent = adjacent(problem.k) && adjacent(problem.v) && !problem.sparse() && !problem.qk_descale;

  for (Index index = 0; index < Index(problem.sequences.size()); ++index) {
    const Sequence& sequence = problem.sequences[index];
    const Index length = sequence.seqlen_q;
    if (length == 0) continue;
    const Index shares = std::ceil(cost_of(problem, sequence, {0, length}, 1) / fair_cost);
    const Index rows = std::clamp(length * group / shares, kLeastRows, most_rows(problem));
    const Index chunks = std::min(length, ceil_div(length * group, rows));
    const Index step = problem.block_mask && problem.block_q * group <= rows ? round_down(rows / group, problem.block_q)
                                                                             : ceil_div(length, chunks);
    const bool direct = rows_per_tile(problem, sequence, std::min(step, length)) <= direct_rows;

    for (Index head = 0, heads = 1; head < heads_k; head += heads) {
      for (Index first = 0; first < length; first += step) {
        const Range queries{first, std::min(first + step, length)}, keys = problem.visible_keys(sequence, queries);
        const Index task_rows = queries.size() * group;
        const double head_cost = cost_of(problem, sequence, queries, 1);
        Index most_parts = task_rows > kMostSplitRows ? 1 : std::max<Index>(1, keys.size() / kLeastSplitKeys);
        if (splits_given) most_parts = task_rows > kMostSplitRows ? 1 : problem.num_splits;
        if (direct && heads_adjacent && length * group <= kBlockRows) {
          heads = std::clamp<double>(fair_cost * most_parts / head_cost + 0.5, 1, kBlockRows / task_rows);
          heads = ceil_div(heads_k - head, ceil_div(heads_k - head, heads));
        }
        const Range task_heads{head, std::min(head + heads, heads_k)};
        const Task task{index, task_heads, queries, keys, direct, head_cost * task_heads.size()};
        const Index parts = std::min<double>(most_parts, task.cost / fair_cost + 0.5);
        add(schedule, problem, task, splits_given ? most_parts : std::max<Index>(parts, 1));
      }
    }
  }
  if (schedule.threads > 1) sort_by_cost(schedule.tasks);
  return schedule;
}

BackwardSchedule schedule_backward(const Problem& problem, int threads) {
  // Enough tasks for a large machine, as far as each row still meets many keys in a round.
  constexpr double kTasks = 64, kLeastKeysPerRound = 256, kMostParts = 32;
  BackwardSchedule schedule;
  const double total = total_cost(problem);
  schedule.threads = total * 3 < kLeastParallelCost ? 1 : threads;
  for (Index index = 0; index < Index(problem.sequences.size()); ++index) {
    const Sequence& sequence = problem.sequences[index];
    const Range queries{0, sequence.seqlen_q};
    if (!queries.size()) continue;
    const double cost = cost_of(problem, sequence, queries, 1);
    const Index rows = queries.size() * problem.group();
    const double room = std::min<double>(keys_seen(problem, sequence, queries) / kLeastKeysPerRound, rows / 256);
    const Index parts = std::max(1.0, std::min({std::ceil(kTasks * cost / total), room, kMostParts}));
    // Under a causal mask, several chunks a hand even out the work.
    const Index chunk_rows = std::clamp(rows / (parts > 1 ? 4 * parts : 1), kLeastRows, most_rows(problem));
    const Index chunk_queries = std::min(ceil_div(chunk_rows, problem.group()), queries.size());
    schedule.rounds = std::max(schedule.rounds, parts);
    for (Index head = 0; head < problem.heads_k(); ++head) {
      for (Index part = parts - 1; part >= 0; --part) {
        schedule.tasks.push_back({index, head, part, parts, chunk_queries, cost / (parts * parts)});
      }
    }
  }
  sort_by_cost(schedule.tasks);
  return schedule;
}

}  // namespace fac
