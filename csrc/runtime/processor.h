// What the processor and the operating system support.
#pragma once

#include <string_view>
#include <vector>

namespace fac {

// The names of the instruction sets that can run here, the fastest first. The order follows from the vendor and the
// features alone, so every run on one machine makes the same choice.
std::vector<std::string_view> usable_instruction_sets();

}  // namespace fac
