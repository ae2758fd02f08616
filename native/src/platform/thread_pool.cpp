#include "platform/thread_pool.h"

#include <pthread.h>
#include <signal.h>

#include <chrono>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "platform/fp_mode.h"
#include "platform/team.h"

namespace primserve {
namespace {

// Long enough to bridge the gap between two primitives, or two inferences in a row; short enough
// that a lightly loaded server sleeps nearly all the time.
constexpr auto kSpinTime = std::chrono::microseconds(300);

// Waking a thread takes a system call of a few microseconds, so each thread wakes only this many,
// and they wake the others.
constexpr int kWakeFanOut = 8;

constexpr int kLineBytes = 64;
// x86 CPUs fetch cache lines in pairs.
constexpr int kLinePair = 2 * kLineBytes;

// A job reaches its operands through a chain of references into its caller's stack, and each link
// would wait for a line from another core. So a worker fetches this much of that stack at once.
// More measures slower, since the caller has to take the lines back.
constexpr int kStackBytes = 1024;

// Spins until `done`, or until the time is up.
template <class Condition>
bool spin_until(Condition done) {
  // Most waits end before the clock is first read.
  for (std::optional<std::chrono::steady_clock::time_point> deadline;;) {
    for (int turn = 0; turn < 64; ++turn) {
      if (done()) return true;
      spin_pause();
    }
    const auto now = std::chrono::steady_clock::now();
    if (!deadline) deadline = now + kSpinTime;
    if (now >= *deadline) return false;
  }
}

// Where one thread sleeps. Waking it costs a system call only if it does.
class Sleeper {
 public:
  // May return early.
  template <class Condition>
  void sleep_unless(Condition done) {
    is_asleep_.store(1);
    if (!done()) is_asleep_.wait(1);
    is_asleep_.store(0);
  }

  void wake() {
    if (is_asleep_.load() && is_asleep_.exchange(0)) is_asleep_.notify_one();
  }

 private:
  std::atomic<int> is_asleep_ = 0;  // an int, so that it is its own futex
};

// One thread's share of a region. The owner takes from the front, and thieves from the back.
class Share {
 public:
  void reset(Range tasks) { bounds_.store(pack(tasks), std::memory_order_relaxed); }

  // The task, or -1 when none is left.
  int64_t take(bool from_front) {
    uint64_t bounds = bounds_.load(std::memory_order_relaxed);
    for (;;) {
      Range left{int64_t(bounds >> 32), int64_t(bounds & UINT32_MAX)};
      if (left.size() == 0) return -1;
      const int64_t task = from_front ? left.begin++ : --left.end;
      if (bounds_.compare_exchange_weak(bounds, pack(left))) return task;
    }
  }

 private:
  static uint64_t pack(Range tasks) { return uint64_t(tasks.begin) << 32 | uint64_t(tasks.end); }
  std::atomic<uint64_t> bounds_{0};
};

// One thread's part in a region.
struct Invitation {
  Job job;
  const uint16_t* slots;  // of all the region's threads
  int threads, thread;
};

// A resting worker's CPU has gone to the thread of some run, so it must not spin.
enum State : int { kIdle, kInvited, kWorking, kResting };

// The worker of one slot.
struct Worker {
  // All that changes in a region, so that handing it over moves one cache line each way.
  alignas(kLinePair) std::atomic<int> state = kIdle;
  Share share;
  std::atomic<uintptr_t> callers_stack = 0;  // it is read before the invitation is accepted
  std::optional<Invitation> invitation;

  alignas(kLinePair) Sleeper itself;
  Sleeper caller;  // who waits for it to finish
  bool has_started = false;
};

// What a thread knows of the region or the run that it is in.
struct Context {
  Team* team = nullptr;
  const RegionRunner* diversion = nullptr;
  bool is_in_region = false;
};
constinit thread_local Context context;

}  // namespace

class Pool {
 public:
  Pool(std::span<const Cpu> cpus, int cores) : leases_(cpus, cores), workers_(cpus.size()) {}

  int size() const { return int(workers_.size()); }

  void renew(Lease& lease, int wanted) {
    const int held = lease.size;
    {
      const std::lock_guard lock(mutex_);
      leases_.renew(lease, wanted, current_cpu());
    }
    if (held == 0 && lease.size > 0) workers_[lease.slots[0]].state.store(kResting);
    for (int thread = std::max(held, 1); thread < lease.size; ++thread) start(lease.slots[thread]);
  }

  void end(Lease& lease) {
    const std::lock_guard lock(mutex_);
    leases_.end(lease);
  }

  void run(const uint16_t* slots, int threads, Range tasks, Job job, uintptr_t stack) {
    const auto share_of = [&](int thread) {
      const Range part = split(tasks.size(), threads, thread);
      return Range{tasks.begin + part.begin, tasks.begin + part.end};
    };
    workers_[slots[0]].share.reset(share_of(0));
    // Backwards, so that a worker is invited before the one that wakes it.
    for (int thread = threads - 1; thread > 0; --thread) {
      Worker& worker = workers_[slots[thread]];
      worker.share.reset(share_of(thread));
      worker.callers_stack.store(stack, std::memory_order_relaxed);
      worker.invitation.emplace(Invitation{job, slots, threads, thread});
      worker.state.store(kInvited, std::memory_order_release);
    }
    work({job, slots, threads, 0});
    for (int thread = 1; thread < threads; ++thread) dismiss(workers_[slots[thread]]);
  }

 private:
  void work(const Invitation& invitation) {
    const auto [job, slots, threads, thread] = invitation;
    Share& own = workers_[slots[thread]].share;
    // Taking a task is a barrier, so a worker either sees its invitation or is seen to sleep.
    int64_t task = own.take(true);
    for (int i = thread * kWakeFanOut + 1; i < threads && i <= (thread + 1) * kWakeFanOut; ++i)
      workers_[slots[i]].itself.wake();
    for (; task >= 0; task = own.take(true)) job(task, thread);
    // The caller empties every share. Workers try those 1, 2, 4 ... places on, which gives each
    // share several thieves, and spares its cache line a visit from every core.
    for (int step = 1; step < threads; step += thread ? step : 1) {
      Share& share = workers_[slots[(thread + step) % threads]].share;
      while ((task = share.take(false)) >= 0) job(task, thread);
    }
  }

  // A worker that has not started by now is not waited for, since its core may be busy.
  static void dismiss(Worker& worker) {
    int state = worker.state.load();
    if (state == kInvited && worker.state.compare_exchange_strong(state, kIdle)) return;
    const auto has_finished = [&] { return worker.state.load() == kIdle; };
    if (spin_until(has_finished)) return;
    while (!has_finished()) worker.caller.sleep_unless(has_finished);
  }

  void start(int slot) {
    if (workers_[slot].has_started) return;
    try {
      std::thread(&Pool::serve, this, slot, leases_.neighbours(slot)).detach();
      workers_[slot].has_started = true;
    } catch (const std::exception&) {
      // The system allows no more threads, so the others will steal this one's share.
    }
  }

  [[noreturn]] void serve(int slot, const std::vector<int>& neighbours) {
    // Signals belong to the application's own threads.
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    // The system keeps a thread where it is while that CPU is free. Pinned, the workers of several
    // processes could be stuck on the same cores while others idle.
    if (!neighbours.empty()) migrate_to(neighbours);
    const FlushDenormals flush;
    context.is_in_region = true;
    Worker& worker = workers_[slot];
    for (;;) {
      int state = kIdle;
      spin_until([&] { return (state = worker.state.load(std::memory_order_relaxed)) != kIdle; });
      if (state != kInvited) {
        worker.itself.sleep_unless([&] { return worker.state.load() == kInvited; });
        continue;
      }
      const uintptr_t stack = worker.callers_stack.load(std::memory_order_relaxed);
      for (int at = 0; at < kStackBytes; at += kLineBytes)
        __builtin_prefetch(reinterpret_cast<const void*>(stack + at));
      if (worker.state.compare_exchange_strong(state, kWorking)) {
        work(*worker.invitation);
        worker.state.store(kIdle);
        worker.caller.wake();
      }
    }
  }

  std::mutex mutex_;  // for leases_. A worker belongs to whoever holds its slot
  Leases leases_;
  alignas(kLinePair) std::vector<Worker> workers_;
};

namespace {

// Pools are never destroyed, since their workers never end.
std::atomic<Pool*> process_pool = nullptr;

// A forked child has none of the workers, so it starts afresh.
[[maybe_unused]] const int kForgetsOnFork =
    pthread_atfork(nullptr, nullptr, [] { process_pool = nullptr; });

Pool& pool() {
  Pool* found = process_pool.load();
  if (found) return *found;
  auto made = std::make_unique<Pool>(usable_cpus(), default_thread_count());
  return process_pool.compare_exchange_strong(found, made.get()) ? *made.release() : *found;
}

}  // namespace

Team::Team() : outer_(std::exchange(context.team, this)) {}

Team::~Team() {
  if (lease_.wanted) pool_->end(lease_);
  context.team = outer_;
}

int Team::take_width() { return std::exchange(width_, 1); }

void Team::run(int threads, int64_t tasks, Job job) {
  width_ = std::max(width_, threads);
  if (!pool_) pool_ = &pool();
  // Past the frames of the pool itself.
  const uintptr_t stack = uintptr_t(__builtin_frame_address(0)) + kLinePair;
  // A run that has no workers asks again after each task, since a region may be long.
  for (int64_t task = 0; task < tasks; job(task++, 0)) {
    if (threads > lease_.wanted || lease_.is_stale.load(std::memory_order_relaxed))
      pool_->renew(lease_, std::max(threads, lease_.wanted));
    const int size = int(std::min<int64_t>({threads, lease_.size, tasks - task}));
    if (size > 1) return pool_->run(lease_.slots, size, {task, tasks}, job, stack);
  }
}

void parallel_for(int threads, int64_t tasks, Job job) {
  threads = int(std::min<int64_t>({threads, tasks, kMaxThreads}));
  if (threads <= 1 || tasks > UINT32_MAX || context.is_in_region) {
    for (int64_t task = 0; task < tasks; ++task) job(task, 0);
    return;
  }
  struct InRegion {
    Context& own = context;
    InRegion() { own.is_in_region = true; }
    ~InRegion() { own.is_in_region = false; }
  } const region;
  if (region.own.diversion) return (*region.own.diversion)(threads, tasks, job);
  if (region.own.team) return region.own.team->run(threads, tasks, job);
  Team().run(threads, tasks, job);
}

int runnable_threads(int threads) {
  return threads == 1 || context.diversion ? threads : std::min(threads, pool().size());
}

void divert_regions(const RegionRunner* runner) { context.diversion = runner; }

void assume_cpus(std::span<const Cpu> cpus) { process_pool = new Pool(cpus, count_cores(cpus, 0)); }

}  // namespace primserve
