#include "platform/cpu.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif
#include <strings.h>

#include <algorithm>
#include <cstdlib>

#include "core/error.h"

namespace primserve {

// clang-format off
namespace portable::portable { extern const Kernels kernels; }
namespace neon::neon { extern const Kernels kernels; }
namespace neon::neon_dot { extern const Kernels kernels; }
namespace avx2::avx2 { extern const Kernels kernels; }
namespace avx2::avx2_vnni { extern const Kernels kernels; }
namespace avx512::avx512 { extern const Kernels kernels; }
namespace avx512::avx512_vnni { extern const Kernels kernels; }
// clang-format on

namespace {

enum Feature : unsigned {
  kNeon = 1,
  kNeonDot = 2,
  kAvx2 = 4,
  kAvxVnni = 8,
  kAvx512 = 16,
  kAvx512Vnni = 32
};

unsigned cpu_features() {
#if defined(PS_EMULATE_AVX512)
  return kAvx2 | kAvxVnni | kAvx512 | kAvx512Vnni;
#elif defined(__x86_64__)
  // Not every compiler has a name for F16C and AVX-VNNI.
  unsigned a, b, c, d;
  const bool has_f16c = __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
  return (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c) * kAvx2 |
         (__get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1) * kAvxVnni |
         (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) * kAvx512 |
         (__builtin_cpu_supports("avx512vnni") != 0) * kAvx512Vnni;
#elif defined(__aarch64__) && defined(__linux__)
  return kNeon | (getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? kNeonDot : 0u);
#elif defined(__aarch64__) && defined(__APPLE__)
  return kNeon | kNeonDot;
#else
  return 0;
#endif
}

#if defined(__x86_64__)
#define ON_X86(kernels) kernels
#else
#define ON_X86(kernels) nullptr
#endif
#if defined(__aarch64__)
#define ON_ARM(kernels) kernels
#else
#define ON_ARM(kernels) nullptr
#endif

// One order for all architectures lets one setting of PRIMSERVE_MAX_ISA serve a mixed fleet.
constexpr struct Level {
  const char* name;
  unsigned needs;
  const Kernels* kernels;
} kLevels[] = {
    {"portable", 0, &portable::portable::kernels},
    {"neon", kNeon, ON_ARM(&neon::neon::kernels)},
    {"neon_dot", kNeon | kNeonDot, ON_ARM(&neon::neon_dot::kernels)},
    {"avx2", kAvx2, ON_X86(&avx2::avx2::kernels)},
    {"avx2_vnni", kAvx2 | kAvxVnni, ON_X86(&avx2::avx2_vnni::kernels)},
    {"avx512", kAvx2 | kAvx512, ON_X86(&avx512::avx512::kernels)},
    {"avx512_vnni", kAvx2 | kAvx512 | kAvx512Vnni, ON_X86(&avx512::avx512_vnni::kernels)},
};

std::vector<Kernels> find_kernels() {
  const char* cap = std::getenv("PRIMSERVE_MAX_ISA");
  const unsigned features = cpu_features();
  std::vector<Kernels> tables;
  for (const auto& [name, needs, kernels] : kLevels) {
    if ((features & needs) == needs) tables.insert(tables.begin(), *kernels);
    if (cap && strcasecmp(cap, name) == 0) return tables;
  }
  require(!cap || !*cap, "PRIMSERVE_MAX_ISA is '", cap,
          "'; expected portable, neon, neon_dot, avx2, avx2_vnni, avx512 or avx512_vnni");
  return tables;
}

}  // namespace

const std::vector<Kernels>& usable_kernels() {
  static const std::vector<Kernels> tables = find_kernels();
  return tables;
}

}  // namespace primserve
