#include "core/dump.h"

#include <atomic>
#include <cstdlib>
#include <fstream>

#ifdef __ELF__
// The linker defines these for the section that kernels/extent.h fills with pairs of addresses.
extern "C" const char *const __start_ps_kernel_extents[], *const __stop_ps_kernel_extents[];
#endif

namespace primserve {
namespace {

std::atomic<bool>& is_dumping() {
  static std::atomic<bool> dumping = [] {
    const char* setting = std::getenv("PRIMSERVE_JIT_DUMP");
    return setting && std::atoi(setting) != 0;
  }();
  return dumping;
}

// Where the operation spends its time.
uintptr_t main_kernel(ps_primitive_kind_t kind, const Candidate& chosen) {
  const Kernels& kernels = *chosen.kernels;
  if (chosen.name.starts_with("depthwise")) return uintptr_t(kernels.depthwise);
  if (chosen.name.starts_with("int8")) return uintptr_t(kernels.multiply_bytes);
  switch (kind) {
    case ps_convolution:
    case ps_deconvolution:
    case ps_inner_product:
    case ps_matmul:
    case ps_attention:
    case ps_chain:
    case ps_rnn: return uintptr_t(kernels.multiply);
    case ps_pooling: return uintptr_t(kernels.pool_max);
    case ps_softmax:
    case ps_reduction:
    case ps_batch_normalization:
    case ps_layer_normalization: return uintptr_t(kernels.reduce);
    case ps_reorder:
    case ps_concat:
    case ps_shuffle: return uintptr_t(kernels.transpose);
    default: return uintptr_t(kernels.eltwise);
  }
}

// All that was compiled with the function, since an entry point only picks among its tiles.
std::string_view code_around([[maybe_unused]] uintptr_t function) {
#ifdef __ELF__
  for (auto extent = __start_ps_kernel_extents; extent != __stop_ps_kernel_extents; extent += 2) {
    if (uintptr_t(extent[0]) <= function && function < uintptr_t(extent[1]))
      return {extent[0], extent[1]};
  }
#endif
  return {};
}

}  // namespace

void dump_kernel(const Operation& operation) {
  if (!is_dumping() || operation.implementation() == "ref:any") return;
  static std::atomic<int> counter = 0;
  const Family& family = *operation.asked.family;
  const Candidate& chosen = candidates(family)[operation.candidate];
  const std::string_view code = code_around(main_kernel(family.kind, chosen));
  std::string name =
      join("ps_dump_", ps_prim_kind2str(family.kind), "_", chosen.name, ".", counter++, ".bin");
  std::ranges::replace(name, ':', '_');
  // As in 0.18, a file that cannot be written is no failure.
  if (!code.empty()) std::ofstream(name, std::ios::binary) << code;
}

}  // namespace primserve

ps_status_t ps_set_jit_dump(int dump) {
  primserve::is_dumping() = dump != 0;
  return ps_success;
}
