// The two ways to run a task of the forward pass.
#pragma once

#include "attention/schedule.h"

namespace fac::FAC_ISA {

// `next` is the task that this thread will probably run after this one, if any.
using RunTask = void (*)(const Problem& problem, const Task& task, const Task* next, float* partials);

// For tasks in which many rows meet each key.
void prefill(const Problem& problem, const Task& task, const Task* next, float* partials);

// For direct tasks, in which at most direct_rows(problem) do. That is 0 if the keys cannot be read in place.
void decode(const Problem& problem, const Task& task, const Task* next, float* partials);
Index direct_rows(const Problem& problem);

}  // namespace fac::FAC_ISA

namespace fac::FAC_BASE {
void prefill(const Problem& problem, const Task& task, const Task* next, float* partials);
}  // namespace fac::FAC_BASE
