// Which run has which CPUs. This is only the bookkeeping: it has no threads and no lock.
#pragma once

#include <atomic>

#include "platform/thread_pool.h"
#include "platform/topology.h"

namespace primserve {

// The slots of one run. A slot is the right to keep one CPU busy. The run's own thread fills the
// first, and each further one comes with a worker.
struct Lease {
  // Workers read these in every region, so they share no cache line with anything that changes.
  alignas(64) uint16_t slots[kMaxThreads];
  alignas(64) int size = 0;
  int wanted = 0;  // 0 until the lease begins
  int share = 0;   // the size that is fair beside the other runs
  // Whether size and share differ. It is the only field that others change while the run reads it.
  std::atomic<bool> is_stale = false;
  Lease* next = nullptr;
};

class Leases {
 public:
  // Runs share `cores` slots between them, or as many as the widest wants, but never more than
  // there are CPUs.
  Leases(std::span<const Cpu> cpus, int cores);

  // Brings the lease as near to its fair share as the free slots allow. It keeps its first slots,
  // and their order. `cpu` is where the run's own thread is.
  void renew(Lease& lease, int wanted, int cpu);
  void end(Lease& lease);

  // The CPUs that share an L3 cache with this slot, or none if all do.
  std::vector<int> neighbours(int slot) const;

 private:
  // The first threads of the cores of one L3 domain, or else their further SMT threads.
  struct Group {
    int domain, package;
    bool is_smt;
    std::vector<uint16_t> slots = {};
    int free = 0;
  };
  struct Slot {
    Cpu cpu;
    int group;
    bool is_free = true;
  };

  void unlink(Lease& lease);
  void apportion();
  void grow(Lease& lease, int cpu);
  void shrink(Lease& lease, int size);

  int cores_;
  int shared_ = 0, leased_ = 0;  // the sums of all shares, and of all sizes
  std::vector<Slot> slots_;
  std::vector<Group> groups_;
  Lease* leases_ = nullptr;  // those that want least come first
};

}  // namespace primserve
