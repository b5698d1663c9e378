// Writing new tokens into a KV cache, and taking them out again if the attention after it fails.
#pragma once

#include "attention/problem.h"

namespace fac {

// Appends the problem's new tokens, which may be views of the cache, and then calls `forward` with the rotated queries.
void append_and_forward(Problem& problem, int threads, void (*forward)(const Problem&, int threads));

// The `forward` of an append alone. It leaves the rotated queries in `out`, if there is one.
void copy_queries(const Problem& problem, int threads);

}  // namespace fac
