// The cores and caches that this process may use.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

namespace primserve {

// A logical CPU. Its core and its L3 domain go by the lowest CPU that they hold.
struct Cpu {
  int id, core, domain, package;
  bool operator==(const Cpu&) const = default;
};

// These read /sys and /proc under `root`, which is "/" but in tests.
// The online CPUs, in rising order. None if the system does not describe them.
std::vector<Cpu> read_cpus(const std::filesystem::path& root);
// One core's part of its L2 cache, or 0 if that is unknown.
int64_t read_l2_bytes(const std::filesystem::path& root);
// Whole cores that the cgroups (v1 or v2) allow; 0 means no limit.
int cgroup_core_quota(const std::filesystem::path& root);

// The CPUs in the calling thread's affinity mask. There is at least one.
std::vector<Cpu> usable_cpus();
// The physical cores among `cpus`, up to a `quota` that is not 0.
int count_cores(std::span<const Cpu> cpus, int quota);
// The physical cores that affinity and cgroup allow. Two threads of one core share its FMA units.
int default_thread_count();

// The CPU that runs the calling thread, or -1.
int current_cpu();
// Moves the calling thread to one of these CPUs, and leaves the system free to move it on.
void migrate_to(std::span<const int> cpus);

// One core's L2 cache. Block sizes follow it, so no result may depend on them.
int64_t l2_bytes();

}  // namespace primserve
