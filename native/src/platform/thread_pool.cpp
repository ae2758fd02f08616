#include "platform/thread_pool.h"

#include <pthread.h>
#include <signal.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "platform/fp_mode.h"

namespace primserve {
namespace {

// Long enough to bridge the gap between two primitives, or two inferences in a row; short enough
// that a lightly loaded server sleeps nearly all the time.
constexpr auto kSpinTime = std::chrono::microseconds(300);

// Spins until `done`, or until the time is up.
template <class Condition>
bool spin_until(Condition done) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int turn = 0; turn < 64; ++turn) {
      if (done()) return true;
      spin_pause();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

// One thread's share of a job. The owner takes from the front, and thieves from the back.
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
      if (bounds_.compare_exchange_weak(bounds, pack(left), std::memory_order_relaxed)) return task;
    }
  }

 private:
  static uint64_t pack(Range tasks) { return uint64_t(tasks.begin) << 32 | uint64_t(tasks.end); }
  std::atomic<uint64_t> bounds_{0};
};

class Pool {
 public:
  // Returns false, with nothing done, while another caller has the workers.
  bool try_run(int threads, int64_t tasks, Job job) {
    if (busy_.exchange(true, std::memory_order_acquire)) return false;
    job_ = &job;
    threads_ = grow_to(threads);
    for (int thread = 0; thread < threads_; ++thread) {
      seats_[thread].share.reset(split(tasks, threads_, thread));
    }
    for (int thread = 1; thread < threads_; ++thread) {
      seats_[thread].state.store(kInvited);
      seats_[thread].state.notify_one();
    }
    work(0);
    for (int thread = 1; thread < threads_; ++thread) dismiss(seats_[thread].state);
    busy_.store(false, std::memory_order_release);
    return true;
  }

 private:
  enum State : int { kIdle, kInvited, kWorking };

  // A cache line each, so that threads do not disturb each other.
  struct alignas(64) Seat {
    std::atomic<int> state{kIdle};
    Share share;
  };

  // A worker that has not started by now is not waited for, since its core may be busy.
  static void dismiss(std::atomic<int>& state) {
    if (int invited = kInvited; state.compare_exchange_strong(invited, kIdle)) return;
    if (!spin_until([&] { return state.load() == kIdle; })) state.wait(kWorking);
  }

  void work(int thread) {
    for (int step = 0; step < threads_; ++step) {
      Share& share = seats_[(thread + step) % threads_].share;
      for (int64_t task; (task = share.take(step == 0)) >= 0;) (*job_)(task, thread);
    }
  }

  [[noreturn]] void serve(int thread) {
    // Signals belong to the application's own threads.
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    const FlushDenormals flush;
    std::atomic<int>& state = seats_[thread].state;
    for (;;) {
      if (!spin_until([&] { return state.load() == kInvited; })) state.wait(kIdle);
      if (int invited = kInvited; state.compare_exchange_strong(invited, kWorking)) {
        work(thread);
        state.store(kIdle);
        state.notify_one();
      }
    }
  }

  int grow_to(int threads) {
    try {
      for (; started_ < threads; ++started_) std::thread(&Pool::serve, this, started_).detach();
    } catch (const std::exception&) {
      // The system allows no more threads. Those that exist give the same results.
    }
    return std::min(threads, started_);
  }

  std::atomic<bool> busy_{false};
  int started_ = 1;  // seat 0 is the caller's
  int threads_ = 0;
  const Job* job_ = nullptr;
  Seat seats_[kMaxThreads];
};

Pool& pool() {
  static Pool instance;
  // A forked child has none of the workers, so it starts afresh.
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { new (&instance) Pool; });
  return instance;
}

}  // namespace

void parallel_for(int threads, int64_t tasks, Job job) {
  threads = int(std::min<int64_t>({threads, tasks, kMaxThreads}));
  if (threads > 1 && tasks <= UINT32_MAX && pool().try_run(threads, tasks, job)) return;
  for (int64_t task = 0; task < tasks; ++task) job(task, 0);
}

}  // namespace primserve
