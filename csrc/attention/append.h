// Writing new tokens into a KV cache that is not quantised, and taking them out again if the attention after it fails.
#pragma once

#include <vector>

#include "attention/problem.h"

namespace fac {

class Append {
 public:
  // The sequences already count the new tokens, which are (sequence, token, head, channel) and may lie in the cache.
  Append(const Problem& problem, const Tensor& k_new, const Tensor& v_new);

  template <class Attend>
  void before(Attend attend) {
    write(new_);
    try {
      attend();
    } catch (...) {
      write(old_);
      throw;
    }
  }

 private:
  // Each slot's key and then its value, end to end.
  using Tokens = std::vector<char>;

  void write(const Tokens& tokens) const;

  const Problem& problem_;
  std::vector<Slot> slots_;
  Tokens new_, old_;
};

}  // namespace fac
