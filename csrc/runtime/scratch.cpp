#include "runtime/scratch.h"

#include <memory>
#include <new>
#include <vector>

namespace fac {

// The nth array that a task takes reuses the nth allocation of the task before it.
struct Scratch::Arena {
  static constexpr std::align_val_t kAlignment{64};
  static constexpr std::size_t kMostKept = 16 << 20;
  struct Free {
    void operator()(void* memory) const { operator delete(memory, kAlignment); }
  };
  struct Block {
    std::unique_ptr<void, Free> memory;
    std::size_t bytes = 0;
  };
  std::vector<Block> blocks;
  std::size_t taken = 0, bytes = 0;
};

Scratch::Scratch()
    : arena_([]() -> Arena& {
        thread_local Arena arena;
        return arena;
      }()) {}

Scratch::~Scratch() {
  arena_.taken = 0;
#ifndef __SANITIZE_ADDRESS__  // which needs every array at its exact size
  if (arena_.bytes <= Arena::kMostKept) return;
#endif
  arena_ = {};
}

void* Scratch::take_bytes(std::size_t bytes) {
  if (arena_.taken == arena_.blocks.size()) arena_.blocks.emplace_back();
  Arena::Block& block = arena_.blocks[arena_.taken++];
  if (block.bytes < bytes) {
    block.memory.reset(operator new(bytes, Arena::kAlignment));
    arena_.bytes += bytes - block.bytes;
    block.bytes = bytes;
  }
  return block.memory.get();
}

}  // namespace fac
