#include "platform/topology.h"

#include <sched.h>
#include <unistd.h>

#include <bitset>
#include <fstream>
#include <thread>

#include "platform/thread_pool.h"

namespace primserve {
namespace {

using Path = std::filesystem::path;

// As many as a cpu_set_t holds.
constexpr int kMaxCpus = 1024;

// The number with which a file begins.
int64_t number_in(const Path& file, int64_t otherwise) {
  int64_t number = 0;
  return std::ifstream{file} >> number ? number : otherwise;
}

// The CPUs of a list such as "0-3,8".
std::vector<int> cpus_in(const Path& file) {
  std::vector<int> cpus;
  std::ifstream list(file);
  for (int first, last; list >> first; list.ignore()) {
    if (last = first; list.peek() == '-') list.ignore() >> last;
    for (int cpu = std::max(first, 0); cpu <= last && cpu < kMaxCpus; ++cpu) cpus.push_back(cpu);
  }
  return cpus;
}

Path cpu_folder(const Path& root, int cpu) {
  return root / "sys/devices/system/cpu" / ("cpu" + std::to_string(cpu));
}

// The folder that describes this level of a CPU's caches, or else one that does not exist.
Path cache_folder(const Path& root, int cpu, int level) {
  for (int index = 0;; ++index) {
    const Path cache = cpu_folder(root, cpu) / "cache" / ("index" + std::to_string(index));
    if (number_in(cache / "level", level) == level) return cache;
  }
}

const std::vector<Cpu>& machine_cpus() {
  // Never destroyed, since other threads may run primitives while the process exits.
  static const auto* const cpus = [] {
    auto* found = new std::vector(read_cpus("/"));
    const int count = found->empty() ? std::max<int>(1, std::thread::hardware_concurrency()) : 0;
    for (int id = 0; id < count; ++id) found->push_back({id, id, 0, 0});
    return found;
  }();
  return *cpus;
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

std::vector<Cpu> read_cpus(const Path& root) {
  std::vector<Cpu> cpus;
  for (int id : cpus_in(root / "sys/devices/system/cpu/online")) {
    const Path topology = cpu_folder(root, id) / "topology";
    const int core = int(number_in(topology / "thread_siblings_list", id));
    if (const auto sibling = std::ranges::find(cpus, core, &Cpu::id); sibling != cpus.end()) {
      cpus.push_back({id, core, sibling->domain, sibling->package});
      continue;
    }
    // Without an L3 cache, the package is the domain.
    const int64_t domain = number_in(cache_folder(root, id, 3) / "shared_cpu_list",
                                     number_in(topology / "core_siblings_list", 0));
    cpus.push_back({id, core, int(domain), int(number_in(topology / "physical_package_id", 0))});
  }
  return cpus;
}

int64_t read_l2_bytes(const Path& root) {
  const Path cache = cache_folder(root, 0, 2);
  const int64_t sharing = std::ssize(cpus_in(cache / "shared_cpu_list")),
                of_core =
                    std::ssize(cpus_in(cpu_folder(root, 0) / "topology/thread_siblings_list"));
  const int64_t cores = std::max<int64_t>(1, sharing / std::max<int64_t>(1, of_core));
  return number_in(cache / "size", 0) * 1024 / cores;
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

std::vector<Cpu> usable_cpus() {
  const std::vector<Cpu>& all = machine_cpus();
#if defined(__linux__)
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    // A container's /sys may list other CPUs than those that it runs on.
    std::vector<Cpu> cpus;
    auto known = all.begin();
    for (int id = 0, left = CPU_COUNT(&allowed); left > 0; ++id) {
      if (!CPU_ISSET(id, &allowed)) continue;
      while (known != all.end() && known->id < id) ++known;
      cpus.push_back(known != all.end() && known->id == id ? *known : Cpu{id, id, 0, 0});
      --left;
    }
    return cpus;
  }
#endif
  return all;
}

int count_cores(std::span<const Cpu> cpus, int quota) {
  std::bitset<kMaxCpus> cores;
  for (const Cpu& cpu : cpus) cores.set(unsigned(cpu.core) % kMaxCpus);
  return std::min(int(cores.count()), quota ? quota : kMaxCpus);
}

int default_thread_count() {
  static const int quota = cgroup_core_quota("/");
  return std::min(count_cores(usable_cpus(), quota), kMaxThreads);
}

#if defined(__linux__)

int current_cpu() { return sched_getcpu(); }

void migrate_to(std::span<const int> cpus) {
  cpu_set_t allowed, wanted{};
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  for (int cpu : cpus) {
    if (CPU_ISSET(cpu, &allowed)) CPU_SET(cpu, &wanted);
  }
  if (sched_setaffinity(0, sizeof wanted, &wanted) == 0)
    sched_setaffinity(0, sizeof allowed, &allowed);
}

#else

int current_cpu() { return -1; }
void migrate_to(std::span<const int>) {}

#endif

int64_t l2_bytes() {
  static const int64_t bytes = [] {
    int64_t reported = read_l2_bytes("/");
#if defined(_SC_LEVEL2_CACHE_SIZE)
    if (reported <= 0) reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    // Block sizes have been measured in this range alone.
    return reported > 0 ? std::clamp<int64_t>(reported, 256 << 10, 2 << 20) : 512 << 10;
  }();
  return bytes;
}

}  // namespace primserve
