#include "runtime/processor.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef _WIN32
#include <windows.h>
#endif
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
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
#elif defined(_WIN32)
  return has_bits<17, 18>(GetEnabledXStateFeatures());  // which Wine, running on Linux, leaves clear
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
#elif defined(__aarch64__)
namespace {

struct Features {
  bool dot_product = false, bf16 = false, apple = false;
};

#if defined(__linux__)
Features find_features() {
  // HWCAP_CPUID, HWCAP_ASIMDDP and HWCAP2_BF16, which older headers lack.
  constexpr unsigned long kReadsId = 1 << 11, kDotProduct = 1 << 20, kBf16 = 1 << 14;
  constexpr unsigned long kApple = 0x61;
  const unsigned long first = getauxval(AT_HWCAP), second = getauxval(AT_HWCAP2);
  unsigned long id = 0;  // its top byte names the designer, who is Apple in a container or virtual machine on a Mac
  if (first & kReadsId) asm volatile("mrs %0, midr_el1" : "=r"(id));
  return {(first & kDotProduct) != 0, (second & kBf16) != 0, (id >> 24 & 0xff) == kApple};
}
#elif defined(__APPLE__)
bool has_feature(const char* name) {
  int value = 0;
  std::size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
}

Features find_features() {
  return {has_feature("hw.optional.arm.FEAT_DotProd"), has_feature("hw.optional.arm.FEAT_BF16"), true};
}
#else
Features find_features() { return {}; }
#endif

}  // namespace

std::vector<std::string_view> usable_instruction_sets() {
  const Features has = find_features();
  const bool neon_bf16 = has.dot_product && has.bf16;

  std::vector<std::string_view> names;
  if (neon_bf16 && !has.apple) names.push_back("neon_bf16");
  if (has.dot_product) names.push_back("neon_dot");
  if (neon_bf16 && has.apple) names.push_back("neon_bf16");  // Apple's bf16 products are slower than fp32
  names.push_back("baseline");
  return names;
}
#else
std::vector<std::string_view> usable_instruction_sets() { return {"baseline"}; }
#endif

}  // namespace fac
