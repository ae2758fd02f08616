#include "core/cpu.h"

#include <sched.h>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "core/error.h"
#include "core/threads.h"
#include "simd/control.h"

namespace primserve {

namespace portable {
extern const Kernels kernels;
}
namespace neon {
extern const Kernels kernels, extended_kernels;
}
namespace avx2 {
extern const Kernels kernels, extended_kernels;
}
namespace avx512 {
extern const Kernels kernels, extended_kernels;
}

namespace {

std::vector<const Kernels*> detect_kernels() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#if defined(PS_EMULATE_AVX512)
    found = {&avx512::extended_kernels, &avx512::kernels, &avx2::extended_kernels};
#else
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
      if (__builtin_cpu_supports("avx512vnni")) found.push_back(&avx512::extended_kernels);
      found.push_back(&avx512::kernels);
    }
    // Not every compiler has a name for AVX-VNNI.
    if (unsigned a, b, c, d; __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1) {
      found.push_back(&avx2::extended_kernels);
    }
#endif
    found.push_back(&avx2::kernels);
  }
#elif defined(__aarch64__)
#if defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&neon::extended_kernels);
#endif
  found.push_back(&neon::kernels);
#endif
  found.push_back(&portable::kernels);
  return found;
}

std::vector<const Kernels*> capped(std::vector<const Kernels*> tables) {
  const char* setting = std::getenv("PRIMSERVE_MAX_ISA");
  if (!setting || !*setting) return tables;
  std::string cap = setting;
  for (char& letter : cap) letter = char(std::tolower(static_cast<unsigned char>(letter)));
  // Ranked across architectures, so that one setting can serve a mixed fleet.
  const std::vector<std::string> ranked = {"portable",  "neon",   "neon_dot",   "avx2",
                                           "avx2_vnni", "avx512", "avx512_vnni"};
  const auto limit = std::ranges::find(ranked, cap);
  require(limit != ranked.end(), "PRIMSERVE_MAX_ISA is '", setting,
          "'; expected portable, neon, neon_dot, avx2, avx2_vnni, avx512 or avx512_vnni");
  std::erase_if(tables, [&](auto* table) { return std::ranges::find(ranked, table->isa) > limit; });
  return tables;
}

int quota_in(const std::filesystem::path& group) {
  int64_t quota = 0, period = 0;
  if (std::ifstream v2{group / "cpu.max"}) {
    v2 >> quota >> period;  // "max" does not parse, and leaves no limit
  } else {
    std::ifstream{group / "cpu.cfs_quota_us"} >> quota;
    std::ifstream{group / "cpu.cfs_period_us"} >> period;
  }
  // Rounded down: a thread too many gets the whole process throttled.
  return quota > 0 && period > 0 ? int(std::clamp<int64_t>(quota / period, 1, 1 << 20)) : 0;
}

}  // namespace

const std::vector<const Kernels*>& usable_kernels() {
  static const std::vector<const Kernels*> tables = capped(detect_kernels());
  return tables;
}

int cgroup_core_quota(const std::filesystem::path& root) {
  int smallest = 0;
  std::ifstream membership(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(membership, id, ':') &&
                                          std::getline(membership, controllers, ':') &&
                                          std::getline(membership, path);) {
    const bool v1_cpu = ("," + controllers + ",").find(",cpu,") != std::string::npos;
    if (!controllers.empty() && !v1_cpu) continue;
    // Any ancestor may set the limit, and a container sees its own group as the root.
    for (std::filesystem::path group = path;; group = group.parent_path()) {
      const int quota =
          quota_in(root / "sys/fs/cgroup" / (v1_cpu ? "cpu" : "") / group.relative_path());
      if (quota && (!smallest || quota < smallest)) smallest = quota;
      if (!group.has_relative_path()) break;
    }
  }
  return smallest;
}

int default_thread_count() {
  // Counting them reads a file, which takes longer than a small sgemm.
  static const int online = int(std::max(1u, std::thread::hardware_concurrency()));
  int cores = online;
#if defined(__linux__)
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = CPU_COUNT(&allowed);
#endif
  static const int quota = cgroup_core_quota("/");
  return std::min({cores, quota ? quota : cores, kMaxThreads});
}

FlushDenormals::FlushDenormals() : saved_mode_(float_mode()) { set_float_mode(kKernelFloatMode); }
FlushDenormals::~FlushDenormals() { set_float_mode(saved_mode_); }

}  // namespace primserve
