#include "attention/forward.h"

#include <memory>

#include "attention/results.h"
#include "runtime/entries.h"
#include "runtime/threads.h"

namespace fac::FAC_ISA {

void forward(const Problem& problem, int threads) {
  const RunTask run_packed = prefill_for(problem), run_direct = decode_for(problem);
  const ForwardSchedule schedule = schedule_forward(problem, direct_rows(problem), threads);
  const std::unique_ptr<float[]> partials(new float[schedule.partial_rows * partial_floats(problem)]);
  parallel_for(schedule.tasks.size(), schedule.threads, [&](Index i) {
    const Task& task = schedule.tasks[i];
    const Task* next = i + schedule.threads < Index(schedule.tasks.size()) ? &task + schedule.threads : nullptr;
    (task.direct ? run_direct : run_packed)(problem, task, next, partials.get());
  });
  if (schedule.splits.empty()) return;
  parallel_for(schedule.splits.size(), schedule.threads,
               [&](Index i) { merge_parts(problem, schedule.splits[i], partials.get()); });
}

}  // namespace fac::FAC_ISA
