#include "kernels/entries.h"

namespace primserve::PS_ISA {

void PS_INSTALL(Kernels& table) {
  static_assert(kMr <= kMaxMr && kInt8Mr <= kMr);
  table.lanes = kLanes;
  table.gemm_f32 = {kMr, kNr, 1, sizeof(float), sizeof(float), gemm_f32};
  table.gemm_bf16 = {kMr, kNr, 1, sizeof(float), sizeof(uint16_t), gemm_bf16};
  table.gemm_blocks = {kMr, kNr, 0, 0, 0, gemm_blocks};
#define PS_FILL(name) table.name = name;
  PS_SLOTS(PS_FILL)
  PS_INSTALL_INT8(table);
}

}  // namespace primserve::PS_ISA
