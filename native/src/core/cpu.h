// What this machine offers: instruction sets, cores and floating-point modes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "kernels/kernels.h"

namespace primserve {

// The kernel tables that this CPU can run under PRIMSERVE_MAX_ISA, best first.
const std::vector<const Kernels*>& usable_kernels();

// The smaller of CPU affinity and cgroup quota.
int default_thread_count();

// Whole cores that the cgroups (v1 or v2) of the file system at `root` allow; 0 means no limit.
int cgroup_core_quota(const std::filesystem::path& root);

// Denormals slow some CPUs thirtyfold, so they count as zero while one of these lives.
class FlushDenormals {
 public:
  FlushDenormals();
  ~FlushDenormals();
  FlushDenormals(const FlushDenormals&) = delete;

 private:
  uint64_t saved_mode_;
};

}  // namespace primserve
