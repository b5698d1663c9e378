#include "runtime/kernels.h"
#include "runtime/processor.h"

namespace fac {

// CMake writes builds.inc, with one FAC_BUILD(name) for each instruction set that it compiles.
#define FAC_BUILD(name)         \
  namespace name {              \
  extern const Kernels kernels; \
  }
#include "builds.inc"
#undef FAC_BUILD

std::vector<const Kernels*> built_kernels() {
#define FAC_BUILD(name) &name::kernels,
  return {
#include "builds.inc"
  };
}

const std::vector<const Kernels*>& supported_kernels() {
  static const std::vector<const Kernels*> supported = [] {
    std::vector<const Kernels*> found;
    for (const std::string_view name : usable_instruction_sets()) {
      for (const Kernels* kernels : built_kernels()) {
        if (name == kernels->name) found.push_back(kernels);
      }
    }
    return found;
  }();
  return supported;
}

}  // namespace fac
