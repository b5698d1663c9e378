// Each thread's working memory.
#pragma once

#include "runtime/tensor.h"

namespace fac {

// Uninitialised, 64-byte aligned arrays that last as long as this object. A thread may have one Scratch at a time.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;

  template <class T>
  FAC_INLINE T* take(Index count) {
    return static_cast<T*>(take_bytes(count * sizeof(T)));
  }

 private:
  void* take_bytes(std::size_t bytes);
  struct Arena;
  Arena& arena_;
};

}  // namespace fac
