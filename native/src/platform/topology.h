// The cores and caches that this process may use.
#pragma once

#include <cstdint>
#include <filesystem>

namespace primserve {

// The smaller of CPU affinity and cgroup quota.
int default_thread_count();
// Whole cores that the cgroups (v1 or v2) of the file system at `root` allow; 0 means no limit.
int cgroup_core_quota(const std::filesystem::path& root);

// One core's L2 cache. Block sizes follow it, so no result may depend on them.
int64_t l2_bytes();

}  // namespace primserve
