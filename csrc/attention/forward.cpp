#include "attention/forward.h"

#include <atomic>
#include <memory>

#include "attention/results.h"
#include "runtime/entries.h"
#include "runtime/threads.h"

namespace fac::FAC_ISA {
namespace {

// Adds a later part's partial rows, for one key head, to those of the parts before it.
__attribute__((noinline)) void merge(const Problem& problem, const Task& task, Index head_k, float* sums,
                                     const float* part) {
  const Index floats = partial_floats(problem), values = floats - 2, rows = task.queries.size() * problem.group();
  const float to_log2 = ScoreRules(problem, task.sequence, head_k).to_log2;
  const Index first = (head_k - task.heads_k.first) * rows * floats;
  for (Index row = first; row < first + rows * floats; row += floats) {
    float* a = sums + row;
    const float* b = part + row;
    const float max = std::max(a[values], b[values]);
    const Floats weight_a = exp2(splat((a[values] - max) * to_log2)),
                 weight_b = exp2(splat((b[values] - max) * to_log2));
    for (Index c = 0; c < values; c += kLanes) store(a + c, load(a + c) * weight_a + load(b + c) * weight_b);
    a[values] = max;
    a[values + 1] = a[values + 1] * weight_a[0] + b[values + 1] * weight_b[0];
  }
}

__attribute__((noinline)) void write_merged(const Problem& problem, const Task& task, Index head_k, const float* sums) {
  const Index floats = partial_floats(problem), group = problem.group(), rows = task.queries.size() * group;
  const RowWriter writer(problem, ScoreRules(problem, task.sequence, head_k), task.sequence, head_k);
  const float* row = sums + (head_k - task.heads_k.first) * rows * floats;
  for (Index r = 0; r < rows; ++r, row += floats) {
    writer.write(task.queries.first + r / group, head_k * group + r % group, row, row[floats - 2], row[floats - 1]);
  }
}

void run(const Problem& problem, const Task& task, const Task* next, float* partials) {
  const RunTask pass = task.direct ? decode : prefill;
  if (pass(problem, task, next, partials)) return;
  for (const Task* member = &task; member; member = member->joined) {
    Task again = *member;
    again.careful = true, again.joined = nullptr;
    for (Index head_k = task.heads_k.first; head_k < task.heads_k.end; ++head_k) {
      again.heads_k = {head_k, head_k + 1};
      pass(problem, again, nullptr, partials);
      if (again.partial >= 0) again.partial += again.rows(problem);
    }
  }
}

void run_parts_in_turn(const Problem& problem, const Task& task, const Task* next) {
  const Index rows = task.rows(problem), floats = rows * partial_floats(problem);
  const std::unique_ptr<float[]> partials(new float[2 * floats]);
  for (Index i = 0; i < task.parts; ++i) {
    const Task following = task.part(i + 1, rows);
    run(problem, task.part(i, i ? rows : 0), i + 1 < task.parts ? &following : next, partials.get());
    for (Index head_k = task.heads_k.first; i && head_k < task.heads_k.end; ++head_k) {
      merge(problem, task, head_k, partials.get(), partials.get() + floats);
    }
  }
  for (Index head_k = task.heads_k.first; head_k < task.heads_k.end; ++head_k)
    write_merged(problem, task, head_k, partials.get());
}

void merge_parts(const Problem& problem, const Task& task, float* partials) {
  const Index floats = partial_floats(problem);
  float* sums = partials + task.partial * floats;
  for (Index head_k = task.heads_k.first; head_k < task.heads_k.end; ++head_k) {
    for (Index part = 1; part < task.parts; ++part)
      merge(problem, task, head_k, sums, sums + part * task.rows(problem) * floats);
    write_merged(problem, task, head_k, sums);
  }
}

}  // namespace

void forward(const Problem& problem, int threads) {
  const ForwardSchedule schedule = schedule_forward(problem, direct_rows(problem), threads);
  const Index floats = partial_floats(problem), count = schedule.tasks.size();
  const std::unique_ptr<float[]> partials(new float[schedule.partial_rows * floats]);
  const std::unique_ptr<std::atomic<Index>[]> parts_done(new std::atomic<Index>[schedule.shared.size()]());
  parallel_for(schedule.batches, schedule.threads, [&](Index batch) {
    const auto start = [&](Index of) { return count * of / schedule.batches; };
    for (Index i = start(batch), end = start(batch + 1); i < end; ++i) {
      const Index following = i + 1 < end ? i + 1 : start(batch + schedule.threads);
      const Task &task = schedule.tasks[i], *next = following < count ? &schedule.tasks[following] : nullptr;
      task.parts > 1 ? run_parts_in_turn(problem, task, next) : run(problem, task, next, partials.get());
      for (const Task* part = &task; part; part = part->joined) {
        if (part->whole >= 0 && ++parts_done[part->whole] == schedule.shared[part->whole].parts)
          merge_parts(problem, schedule.shared[part->whole], partials.get());
      }
    }
  });
}

}  // namespace fac::FAC_ISA
