#include "attention/problem.h"

#include <stdexcept>

namespace fac {
namespace {

Index page_of(const Problem& problem, const Sequence& sequence, Index column) {
  const Index page = problem.block_table.integer(0, 0, sequence.k_row, column);
  if (page < 0 || page >= problem.k.shape[0]) throw std::invalid_argument("block_table changed during the call");
  return page;
}

}  // namespace

Range Problem::seen_keys(const Sequence& sequence, Range queries) const {
  if (!sequence.extents) return visible_keys(sequence, queries);
  Range keys{};
  for (Index query = queries.first; query < queries.end; ++query) keys = keys.hull(sequence.extents[query].keys);
  return keys;
}

void Problem::locate(const Sequence& sequence, Range keys, Slot* slots) const {
  Index token = sequence.k_start + keys.first;
  if (!block_table) {
    for (Index n = 0; n < keys.size(); ++n) slots[n] = {sequence.k_row, token + n};
    return;
  }
  const Index page_size = k.shape[1];
  Index column = token / page_size;
  token %= page_size;
  for (Index n = 0; n < keys.size(); ++column, token = 0) {
    const Index page = page_of(*this, sequence, column);
    while (token < page_size && n < keys.size()) slots[n++] = {page, token++};
  }
}

void Problem::locate(const Sequence& sequence, const int32_t* keys, Index count, Slot* slots) const {
  const Index row = sequence.k_row, start = sequence.k_start, page_size = k.shape[1];
  for (Index n = 0; n < count; ++n) {
    const Index token = start + keys[n];
    slots[n] = block_table ? Slot{page_of(*this, sequence, token / page_size), token % page_size} : Slot{row, token};
  }
}

}  // namespace fac
