#include <atomic>
#include <chrono>
#include <deque>

#include "api/handles.h"
#include "kernels/gemm.h"
#include "platform/cpu.h"
#include "platform/thread_pool.h"
#include "platform/topology.h"

using namespace primserve;

namespace {

struct Catalogue {
  Catalogue() {
    for (const Family* family : families()) {
      std::vector<const char*>& names = implementations.emplace_back();
      for (const Candidate& candidate : candidates(*family))
        names.push_back(candidate.name.c_str());
      infos.push_back({family->kind, int(family->algorithms.size()), family->algorithms.data(),
                       int(family->data_types.size()), family->data_types.data(), int(names.size()),
                       names.data(), int(family->prop_kinds.size()), family->prop_kinds.data()});
    }
  }
  std::deque<std::vector<const char*>> implementations;
  std::vector<ps_primitive_info_t> infos;
};

}  // namespace

size_t ps_engine_get_count(ps_engine_kind_t kind) { return kind == ps_cpu; }

ps_status_t ps_engine_create(ps_engine_t* engine, ps_engine_kind_t kind, size_t index) {
  return guard([&] {
    require(index < ps_engine_get_count(kind), "the only engine is CPU engine 0");
    usable_kernels();  // reports a misspelt PRIMSERVE_MAX_ISA at once
    publish(engine, {default_thread_count()});
  });
}

ps_status_t ps_engine_get_kind(ps_engine_t engine, ps_engine_kind_t* kind) {
  return guard([&] {
    deref(engine);
    deref(kind) = ps_cpu;
  });
}

ps_status_t ps_engine_destroy(ps_engine_t engine) { return destroy(engine); }

ps_status_t ps_engine_get_isa(ps_engine_t engine, const char** isa) {
  return guard([&] {
    deref(engine);
    deref(isa) = usable_kernels().front().isa;
  });
}

ps_status_t ps_engine_get_threads(ps_engine_t engine, int* threads) {
  return guard([&] { deref(threads) = deref(engine).threads; });
}

ps_status_t ps_engine_set_threads(ps_engine_t engine, int threads) {
  return guard([&] {
    require(threads >= 1 && threads <= kMaxThreads, "expected 1 to ", kMaxThreads, " threads, got ",
            threads);
    deref(engine).threads = threads;
  });
}

ps_status_t ps_engine_measure_peak(ps_engine_t engine, double* flops_per_second) {
  return guard([&] {
    // About two milliseconds each. The fastest is the one that nothing disturbed.
    constexpr int64_t kRounds = 1 << 20, kTries = 20;
    const int threads = deref(engine).threads;
    double& peak = deref(flops_per_second) = 0;
    for (int attempt = 0; attempt < kTries; ++attempt) {
      std::atomic<int64_t> flops = 0;
      const auto start = std::chrono::steady_clock::now();
      parallel_for(threads, threads,
                   [&](int64_t, int) { flops += usable_kernels().front().gemm->spin(kRounds); });
      const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
      peak = std::max(peak, double(flops) / time.count());
    }
  });
}

const ps_primitive_info_t* ps_engine_get_primitive_info(ps_engine_t engine, int index) {
  const ps_primitive_info_t* info = nullptr;
  guard([&] {
    deref(engine);
    static const Catalogue catalogue;
    if (size_t(index) < catalogue.infos.size()) info = &catalogue.infos[index];
  });
  return info;
}
