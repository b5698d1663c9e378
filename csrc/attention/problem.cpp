#include "attention/problem.h"

#include <stdexcept>

namespace fac {

Index Problem::page(const Sequence& sequence, Index column) const {
  const Index found = block_table.integer(0, 0, sequence.k_row, column);
  if (found < 0 || found >= k.shape[0]) throw std::invalid_argument("block_table changed during the call");
  return found;
}

Range Problem::seen_keys(const Sequence& sequence, Range queries) const {
  if (!sequence.extents) return visible_keys(sequence, queries);
  Index first = sequence.seqlen_k, end = 0;
  for (Index query = queries.first; query < queries.end; ++query) {
    const Range keys = sequence.extents[query].keys;
    first = std::min(first, keys.end ? keys.first : first), end = std::max(end, keys.end);
  }
  return {std::min(first, end), end};
}

void Problem::locate(const Sequence& sequence, Range keys, Slot* slots) const {
  for_each_run(sequence, keys, [&](Slot first, Index count) {
    for (Index n = 0; n < count; ++n) *slots++ = {first.row, first.token + n};
  });
}

void Problem::locate(const Sequence& sequence, const int32_t* keys, Index count, Slot* slots) const {
  const Index row = sequence.k_row, start = sequence.k_start, page_size = k.shape[1];
  for (Index n = 0; n < count; ++n) {
    const Index token = start + keys[n];
    slots[n] = block_table ? Slot{page(sequence, token / page_size), token % page_size} : Slot{row, token};
  }
}

}  // namespace fac
