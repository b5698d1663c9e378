// The two ways to run a task of the forward pass.
#pragma once

#include "attention/schedule.h"

namespace fac::FAC_ISA {

// `next` is the task that this thread will probably run after this one, if any. Returns whether its sums were finite.
using RunTask = bool (*)(const Problem& problem, const Task& task, const Task* next, float* partials);

// For tasks in which many rows meet each key.
bool prefill(const Problem& problem, const Task& task, const Task* next, float* partials);

// For direct tasks, in which at most direct_rows(problem) do. That is 0 if the keys cannot be read in place.
bool decode(const Problem& problem, const Task& task, const Task* next, float* partials);
Index direct_rows(const Problem& problem);

}  // namespace fac::FAC_ISA

namespace fac::FAC_BASE {
bool prefill(const Problem& problem, const Task& task, const Task* next, float* partials);
}  // namespace fac::FAC_BASE
