#include "platform/topology.h"

#include <sched.h>
#include <unistd.h>

#include <fstream>
#include <thread>

#include "platform/thread_pool.h"

namespace primserve {
namespace {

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

int64_t l2_bytes() {
#if defined(_SC_LEVEL2_CACHE_SIZE)
  static const int64_t reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  // Anything larger is shared by several cores.
  if (reported > 0) return std::clamp<int64_t>(reported, 256 << 10, 2 << 20);
#endif
  return 512 << 10;
}

}  // namespace primserve
