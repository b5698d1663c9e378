#include "attention/problem.h"

#include <stdexcept>

namespace fac {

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
    const Index page = block_table.integer(0, 0, sequence.k_row, column);
    if (page < 0 || page >= k.shape[0]) throw std::invalid_argument("block_table changed during the call");
    while (token < page_size && n < keys.size()) slots[n++] = {page, token++};
  }
}

}  // namespace fac
