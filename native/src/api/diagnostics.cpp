// The last error, the verbose level, and the files that ps_set_jit_dump asks for.

#include <atomic>
#include <cstdlib>
#include <fstream>

#include "api/handles.h"
#include "kernels/elementwise.h"
#include "kernels/gemm_blocks.h"
#include "kernels/gemm_int8.h"
#include "kernels/reduce.h"
#include "kernels/transpose.h"
#include "kernels/window.h"
#include "primitives/verbose.h"

#ifdef __ELF__
// The linker defines these for the section that kernels/code_range.h fills with pairs of addresses.
extern "C" const char *const __start_ps_kernel_code[], *const __stop_ps_kernel_code[];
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

uintptr_t address_of(MainKernel kernel, const Kernels& kernels) {
  switch (kernel) {
    case kGemm: return uintptr_t(kernels.gemm->f32.run);
    case kInt8Gemm: return uintptr_t(kernels.int8->gemm.run);
    case kBlockGemm: return uintptr_t(kernels.blocks->gemm.run);
    case kInt8BlockGemm: return uintptr_t(kernels.int8_blocks->gemm.run);
    case kWindow: return uintptr_t(kernels.window->depthwise);
    case kReduce: return uintptr_t(kernels.reduce->reduce);
    case kTranspose: return uintptr_t(kernels.copy->transpose);
    default: return uintptr_t(kernels.elementwise->eltwise);
  }
}

// All that was compiled with the function, since an entry point only picks among its tiles.
std::string_view code_around([[maybe_unused]] uintptr_t function) {
#ifdef __ELF__
  for (auto range = __start_ps_kernel_code; range != __stop_ps_kernel_code; range += 2) {
    if (uintptr_t(range[0]) <= function && function < uintptr_t(range[1]))
      return {range[0], range[1]};
  }
#endif
  return {};
}

}  // namespace

void dump_kernel(const Operation& operation) {
  if (!is_dumping() || operation.chosen().is_reference) return;
  static std::atomic<int> counter = 0;
  const Family& family = *operation.asked.family;
  const Candidate& chosen = operation.chosen();
  const std::string_view code =
      code_around(address_of(chosen.implementation.kernel, *chosen.kernels));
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

ps_status_t ps_set_verbose(int level) {
  using namespace primserve;
  return guard([&] {
    require(level >= 0 && level <= 2, "the verbose level is 0, 1 or 2, not ", level);
    verbose_level() = level;
  });
}

const char* ps_last_error() { return primserve::last_error(); }
