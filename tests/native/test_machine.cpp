// The thread pool, core limits and floating-point modes.
#include <unistd.h>

#include <atomic>
#include <cfenv>
#include <fstream>
#include <thread>

#include "harness.h"
#include "platform/thread_pool.h"
#include "platform/topology.h"

namespace {

using Files = std::map<std::string, std::string>;

template <class Read>
auto read_from(const Files& files, Read read) {
  const auto root = std::filesystem::temp_directory_path() / join("primserve-root-", getpid());
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  }
  const auto found = read(root);
  std::filesystem::remove_all(root);
  return found;
}

int quota_with(const Files& files) { return read_from(files, cgroup_core_quota); }

const std::string kCpuFolder = "sys/devices/system/cpu/";

// Eight cores in two packages of two L3 domains. As on x86, CPU n + 8 is the second thread of n.
Files server_files() {
  Files files{{kCpuFolder + "online", "0-15\n"}};
  for (int cpu = 0; cpu < 16; ++cpu) {
    const std::string folder = join(kCpuFolder, "cpu", cpu, "/");
    const int core = cpu % 8, first = core / 2 * 2;
    const std::string siblings = join(core, ",", core + 8, "\n");
    files[folder + "topology/thread_siblings_list"] = siblings;
    files[folder + "topology/physical_package_id"] = join(core / 4, "\n");
    for (int index = 0; index < 4; ++index) {
      const std::string cache = join(folder, "cache/index", index, "/");
      files[cache + "level"] = join(std::max(index, 1), "\n");
      files[cache + "size"] = index < 2 ? "48K\n" : index == 2 ? "1280K\n" : "32768K\n";
      files[cache + "shared_cpu_list"] =
          index < 3 ? siblings : join(first, "-", first + 1, ",", first + 8, "-", first + 9, "\n");
    }
  }
  return files;
}

}  // namespace

TEST(cgroup_quotas_limit_the_threads, 1) {
  const std::string self = "proc/self/cgroup", top = "sys/fs/cgroup/";
  CHECK(quota_with({{self, "0::/\n"}, {top + "cpu.max", "250000 100000\n"}}) == 2);
  CHECK(quota_with({{self, "0::/\n"}, {top + "cpu.max", "50000 100000\n"}}) == 1);
  CHECK(quota_with({{self, "0::/\n"}, {top + "cpu.max", "max 100000\n"}}) == 0);
  CHECK(quota_with({{self, "0::/pod/app\n"},
                    {top + "pod/cpu.max", "300000 100000\n"},
                    {top + "pod/app/cpu.max", "800000 100000\n"}}) == 3);
  CHECK(quota_with({{self, "5:cpuset:/x\n4:cpu,cpuacct:/docker/abc\n"},
                    {top + "cpu/cpu.cfs_quota_us", "400000\n"},
                    {top + "cpu/cpu.cfs_period_us", "100000\n"}}) == 4);
}

TEST(cores_and_caches_come_from_sysfs, 1) {
  Files files = server_files();
  const std::vector<Cpu> cpus = read_from(files, read_cpus);
  CHECK(cpus.size() == 16 && cpus[3] == (Cpu{3, 3, 2, 0}) && cpus[13] == (Cpu{13, 5, 4, 1}));
  CHECK(read_from(files, read_l2_bytes) == 1280 << 10);
  CHECK(count_cores(cpus, 0) == 8 && count_cores(cpus, 3) == 3 && count_cores(cpus, 12) == 8);
  // An affinity mask of both threads of one core, and one of another.
  CHECK(count_cores(std::vector{cpus[1], cpus[9], cpus[12]}, 0) == 2);

  files[kCpuFolder + "online"] = "0,2-3,8\n";
  CHECK(read_from(files, read_cpus) == (std::vector{cpus[0], cpus[2], cpus[3], cpus[8]}));
  // Four cores share an L2 cache.
  files[kCpuFolder + "cpu0/cache/index2/shared_cpu_list"] = "0-3,8-11\n";
  CHECK(read_from(files, read_l2_bytes) == 320 << 10);
}

TEST(what_sysfs_leaves_out_has_a_plain_default, 1) {
  CHECK(read_from({}, read_cpus).empty() && read_from({}, read_l2_bytes) == 0);
  Files files{{kCpuFolder + "online", "0-2"}};
  CHECK(read_from(files, read_cpus) ==
        (std::vector<Cpu>{{0, 0, 0, 0}, {1, 1, 0, 0}, {2, 2, 0, 0}}));
  files[kCpuFolder + "cpu2/topology/core_siblings_list"] = "2-3\n";
  files[kCpuFolder + "cpu2/topology/physical_package_id"] = "1\n";
  CHECK(read_from(files, read_cpus)[2] == (Cpu{2, 2, 2, 1}));
  const std::vector<Cpu> own = usable_cpus();
  CHECK(std::ranges::count(own, current_cpu(), &Cpu::id) == (current_cpu() >= 0));
}

TEST(each_task_runs_once_even_with_several_callers, 1) {
  std::atomic<int> wrong = 0;
  const auto call = [&](int threads) {
    for (int tasks = 0; tasks < 200; ++tasks) {
      std::vector<int> runs(tasks);
      parallel_for(threads, tasks,
                   [&](int64_t task, int thread) { runs[task] += 1 + (thread >= threads); });
      wrong += std::ranges::count(runs, 1) != tasks;
    }
  };
  {
    const std::jthread a(call, 2), b(call, 5);
    call(3);
  }
  CHECK(wrong == 0);
}

TEST(denormals_are_zero_inside_and_the_callers_mode_comes_back, 1) {
  volatile float tiny = 1e-40f, large = 1e10f;
  std::vector<float> a(64 * 64, +tiny), b(a.size(), +large), c(a.size(), 1);
  const int n = 64;
  const float one = 1, zero = 0;
  std::fesetround(FE_UPWARD);
  OK(ps_sgemm("N", "N", &n, &n, &n, &one, a.data(), &n, b.data(), &n, &zero, c.data(), &n));
  volatile float sum = large + 1;
  std::fesetround(FE_TONEAREST);
  CHECK(std::ranges::count(c, 0.f) == n * n);
  CHECK(sum > large && tiny * large > 0);
}
