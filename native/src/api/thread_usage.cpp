#include "api/thread_usage.h"

#include <chrono>
#include <utility>

#include "core/error.h"
#include "platform/team.h"

using namespace primserve;

namespace {

constinit thread_local ThreadUsage usage;

std::vector<double>& own_log() {
  thread_local std::vector<double> log;
  return log;
}

// Every task gets thread 0's scratch memory, which is then in the cache, as each core's own would
// be.
const auto time_tasks = [](int threads, int64_t tasks, Job job) {
  std::vector<double>& log = *usage.log;
  log.insert(log.end(), {double(threads), double(tasks)});
  auto before = std::chrono::steady_clock::now();
  for (int64_t task = 0; task < tasks; ++task) {
    job(task, 0);
    const auto now = std::chrono::steady_clock::now();
    log.push_back(std::chrono::duration<double>(now - std::exchange(before, now)).count());
  }
};
const RegionRunner kRecorder = time_tasks;

}  // namespace

ThreadUsage& ThreadUsage::own() { return usage; }

ps_usage_t ps_program_take_usage() { return std::exchange(usage.totals, {}); }

ps_status_t ps_program_record_regions() {
  return guard([] {
    usage.log = &own_log();
    usage.log->clear();
    divert_regions(&kRecorder);
  });
}

const double* ps_program_take_regions(size_t* count) {
  divert_regions(nullptr);
  usage.log = nullptr;
  *count = own_log().size();
  return own_log().data();
}
