#include "runtime/kernels.h"

namespace fac {

namespace baseline {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}
namespace avx512_bf16 {
extern const Kernels kernels;
}

const std::vector<const Kernels*>& supported_kernels() {
  static const std::vector<const Kernels*> supported = [] {
    std::vector<const Kernels*> found{&baseline::kernels};
#ifdef FAC_X86
    // Every processor with AVX2 has F16C. These tests also cover the operating system's support.
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                            __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (has_avx2) found.push_back(&avx2::kernels);
    if (has_avx512) found.push_back(&avx512::kernels);
    const bool has_dot_products = __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni");
    if (has_avx512 && has_dot_products) found.push_back(&avx512_bf16::kernels);
#endif
    std::reverse(found.begin(), found.end());
    return found;
  }();
  return supported;
}

}  // namespace fac
