// Where each sequence's tokens lie. The twin of _core/attention/sequences.py, which words the errors.
#pragma once

#include "attention/problem.h"

namespace fac {

// Fills problem.sequences from the index tensors. Returns false if any value would lead out of a tensor.
[[nodiscard]] bool find_sequences(Problem& problem);

// Gives the queries that belong to no sequence an output of zero and an LSE of -inf.
void clear_padding(const Problem& problem);

}  // namespace fac
