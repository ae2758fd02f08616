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

int quota_with(const std::map<std::string, std::string>& files) {
  const auto root = std::filesystem::temp_directory_path() / join("primserve-cgroup-", getpid());
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  }
  const int quota = cgroup_core_quota(root);
  std::filesystem::remove_all(root);
  return quota;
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
