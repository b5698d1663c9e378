#include "attention/backward/schedule.h"

#include <cmath>
#include <numeric>
#include <thread>
#include <utility>

#include "attention/schedule.h"
#include "runtime/threads.h"

namespace fac {
namespace {

constexpr Index kChunkRows = 512;           // they share the packing of a tile, and must still stay in cache
constexpr Index kGatheredChunkRows = 2048;  // they share only the adding of their sums
constexpr double kCellsPerSequence = 1024;  // enough for one sequence to keep 128 threads busy
constexpr double kLeastCellCost = 1 << 23;  // reading and adding a cell's rows then costs a few percent
constexpr double kTasksPerThread = 4;
constexpr Index kKeysPerWrite = 1024;

// The whole of a sequence's grid, under its first key head.
BackwardTask grid_of(const Problem& problem, Index index) {
  const Sequence& sequence = problem.sequences[index];
  const Range queries{0, sequence.seqlen_q}, keys{0, sequence.seqlen_k};
  BackwardTask grid{index, {0, 1}, queries, keys, 1, std::max<Index>(keys.end, 1), 0};
  if (!queries.size()) return grid;
  const Index chunk_rows = problem.gathers(sequence) ? kGatheredChunkRows : kChunkRows;
  const Index chunks = std::min(queries.size(), ceil_div(queries.size() * problem.group(), chunk_rows));
  grid.chunk_queries = ceil_div(queries.size(), chunks);
  grid.cost = cost_of(problem, sequence, queries);
  const double parts = std::min(kCellsPerSequence / (chunks * problem.heads_k()), grid.cost / chunks / kLeastCellCost);
  // Parts would cut gathered tiles short, and would all add to the one entry that a bias may have for a query.
  if (parts > 1 && !problem.gathers(sequence) && !(problem.dbias && problem.dbias.shape[3] == 1)) {
    const double seen = problem.visible_keys(sequence, queries.end / 2).size();
    grid.part_keys = std::max(1.0, std::round(seen / parts / kBackwardKeys)) * kBackwardKeys;
  }
  return grid;
}

}  // namespace

// Not calloc: its pages would be read before they are written, and copying each one then interrupts every other thread.
void fill_with_zeros(void* memory, Index bytes, int threads) {
  constexpr Index kStep = 1 << 18;
  parallel_for(ceil_div(bytes, kStep), threads, [&](Index i) {
    std::memset(static_cast<char*>(memory) + i * kStep, 0, std::min(kStep, bytes - i * kStep));
  });
}

BackwardSchedule::BackwardSchedule(const Problem& problem, Round round, int most_threads, Index key_floats,
                                   Index query_floats)
    : key_floats_(key_floats), query_floats_(query_floats) {
  const double total = total_cost(problem, round.sequences) * round.heads_k.size();
  threads = total * 3 < kLeastParallelCost ? 1 : most_threads;
  const double fair_cost = threads > 1 ? total / (threads * kTasksPerThread) : HUGE_VAL;
  const Index heads_k = round.heads_k.size();
  std::vector<Index> waves;
  for (Index index = round.sequences.first; index < round.sequences.end; ++index) {
    const BackwardTask grid = grid_of(problem, index);
    // Small grids go together, so that a token's heads are read and written by one thread.
    const Index heads = std::clamp<double>(std::min(fair_cost / 4, kLeastCellCost) / (grid.cost + 1), 1, heads_k);
    const double chunk_cost = grid.cost * grid.chunk_queries / std::max<Index>(grid.queries.size(), 1);
    for (Index head = round.heads_k.first; head < round.heads_k.end; head += heads) {
      BackwardTask task = grid;
      task.heads_k = round.heads_k.within({head, head + heads});
      task.cost *= task.heads_k.size();
      if (grid.cost > fair_cost) {
        add_shared_grid(problem, task, 2 * chunk_cost > fair_cost, waves);  // under a causal mask, twice the mean
      } else {
        tasks.push_back(task);
        waves.push_back(0);
      }
    }
  }
  if (threads > 1) sort_tasks(waves);
}

void BackwardSchedule::allocate() {
  if (shared_keys.empty()) return;
  const Index floats = key_rows_ * key_floats_ + query_rows_ * query_floats_ + 16;
  sums_.reset(new float[floats]);
  fill_with_zeros(sums_.get(), floats * sizeof(float), threads);
  progress_ = std::vector<std::atomic<Index>>(tasks.size());
  // The chunks before a task have later queries, so none of them adds anything below its first key.
  for (const BackwardTask& task : tasks) report(task, task.keys.first);
}

BackwardSchedule::~BackwardSchedule() = default;

// A task's wave comes after the waves of those it waits for.
void BackwardSchedule::add_shared_grid(const Problem& problem, BackwardTask grid, bool by_cell,
                                       std::vector<Index>& waves) {
  const Sequence& sequence = problem.sequences[grid.sequence];
  grid.key_sums = key_rows_;
  for (Index first = 0; first < grid.keys.end; first += kKeysPerWrite) {
    shared_keys.push_back(
        {grid.sequence, grid.heads_k.first, grid.keys.within({first, first + kKeysPerWrite}), key_rows_ + first});
  }
  key_rows_ += grid.keys.size();

  const Index step = by_cell ? grid.part_keys : std::max<Index>(grid.keys.end, 1);
  std::vector<Index> latest(ceil_div(grid.keys.end, step), -1);  // the last task so far, for each step of the keys
  for (Index first = round_down(grid.queries.end - 1, grid.chunk_queries); first >= 0; first -= grid.chunk_queries) {
    BackwardTask task = grid;
    task.queries = grid.queries.within({first, first + grid.chunk_queries});
    const Range keys = problem.visible_keys(sequence, task.queries);
    if (!keys.size()) {  // it only has zeros to write
      task.keys = {}, task.cost = 0;
      tasks.push_back(task);
      waves.push_back(0);
      continue;
    }
    const Range steps{keys.first / step, ceil_div(keys.end, step)};
    if (steps.size() > 1)
      task.query_sums = std::exchange(query_rows_, query_rows_ + task.queries.size() * problem.group());
    for (Index i = steps.first; i < steps.end; ++i) {
      task.keys = keys.within({i * step, (i + 1) * step});
      task.cost = cost_of(problem, sequence, task.queries) * task.keys.size() / keys.size();
      task.before_keys = std::exchange(latest[i], tasks.size());
      const auto wave_after = [&](Index before) { return before < 0 ? 0 : waves[before] + 1; };
      waves.push_back(std::max(wave_after(task.before_keys), wave_after(task.before_queries)));
      tasks.push_back(task);
      task.before_queries = tasks.size() - 1;
    }
  }
}

// By wave, so that a task seldom has to wait, and within a wave the most expensive first.
void BackwardSchedule::sort_tasks(const std::vector<Index>& waves) {
  std::vector<Index> order(tasks.size()), places(tasks.size());
  std::iota(order.begin(), order.end(), 0);
  const auto earlier = [&](Index a, Index b) {
    return waves[a] != waves[b] ? waves[a] < waves[b] : tasks[a].cost > tasks[b].cost;
  };
  if (std::is_sorted(order.begin(), order.end(), earlier)) return;
  std::stable_sort(order.begin(), order.end(), earlier);
  std::vector<BackwardTask> sorted;
  sorted.reserve(tasks.size());
  for (const Index index : order) {
    places[index] = sorted.size();
    BackwardTask& task = sorted.emplace_back(tasks[index]);
    for (Index* before : {&task.before_keys, &task.before_queries}) {
      if (*before >= 0) *before = places[*before];
    }
  }
  tasks.swap(sorted);
}

void BackwardSchedule::report(const BackwardTask& task, Index progress) {
  if (task.key_sums >= 0 && !progress_.empty())
    progress_[&task - tasks.data()].store(progress, std::memory_order_release);
}

void BackwardSchedule::wait_for(Index task, Index progress) const {
  while (task >= 0 && progress_[task].load(std::memory_order_acquire) < progress) std::this_thread::yield();
}

float* BackwardSchedule::key_sums(Index row) const {
  const Index skipped = -reinterpret_cast<uintptr_t>(sums_.get()) % 64 / sizeof(float);  // to the start of a cache line
  return sums_.get() + skipped + row * key_floats_;
}

float* BackwardSchedule::query_sums(Index row) const { return key_sums(key_rows_) + row * query_floats_; }

}  // namespace fac
