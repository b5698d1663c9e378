#include "runtime/processor.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace fac {

#ifdef __x86_64__
namespace {

struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  explicit Leaf(unsigned leaf, unsigned subleaf = 0) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
};

template <int... Bit>
bool has_bits(unsigned word) {
  return ((word >> Bit & 1) && ...);
}

// XCR0 has a bit for each kind of register that the operating system saves.
unsigned saved_registers() {
  if (!has_bits<27>(Leaf(1).ecx)) return 0;  // OSXSAVE
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

// Linux saves the tile registers only for a process that has asked.
bool may_use_tiles() {
#ifdef __linux__
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return true;
#endif
}

}  // namespace

std::vector<std::string_view> usable_instruction_sets() {
  const Leaf basic(1), extended(7), further(7, 1);
  const unsigned saved = saved_registers();
  const bool has_further = extended.eax >= 1, amd = Leaf(0).ebx == signature_AMD_ebx;
  const bool avx2 = has_bits<1, 2>(saved) && has_bits<12, 28, 29>(basic.ecx) && has_bits<5>(extended.ebx);  // FMA, F16C
  const bool avx_vnni = avx2 && has_further && has_bits<4>(further.eax);
  const bool avx512 = avx2 && has_bits<5, 6, 7>(saved) && has_bits<16, 17, 30, 31>(extended.ebx);  // F, DQ, BW, VL
  const bool avx512_vnni = avx512 && has_bits<11>(extended.ecx);
  const bool avx512_bf16 = avx512_vnni && has_further && has_bits<5>(further.eax);
  const bool amx = avx512_bf16 && has_bits<17, 18>(saved) && has_bits<22, 24>(extended.edx) && may_use_tiles();

  std::vector<std::string_view> names;
  if (amx) names.push_back("amx");
  if (avx512_bf16 && amd) names.push_back("avx512_bf16");
  if (avx512_vnni) names.push_back("avx512_vnni");
  if (avx512) names.push_back("avx512");
  if (avx_vnni) names.push_back("avx_vnni");
  if (avx2) names.push_back("avx2");
  if (avx512_bf16 && !amd) names.push_back("avx512_bf16");  // Intel's bf16 dot product is slower than AVX2
  names.push_back("baseline");
  return names;
}
#else
std::vector<std::string_view> usable_instruction_sets() { return {"baseline"}; }
#endif

}  // namespace fac
