// The kinds of weights that a GEMM can have. A new kind needs a micro-kernel, and a row in the
// table.
#pragma once

#include <optional>

#include "core/primitive.h"
#include "kernels/gemm.h"
#include "tensor/descriptor.h"

namespace primserve {

// An argument as a micro-kernel reads it: in place, or copied to the scratchpad on each run.
struct StagedOperand {
  // Offsets count bytes from the start of a row. Every K group is to be summed.
  KGroups k_groups() const { return {k_offsets.data(), k_run, 0, std::ssize(k_offsets)}; }

  Desc desc;
  std::function<const void*(const Args&)> read;
  // For a kernel that finds its K groups by offset.
  std::vector<int32_t> k_offsets = {};
  int64_t k_run = 0;
};

struct WeightKind {
  // NULL if no micro-kernel multiplies these two.
  static const WeightKind* of(const Desc& src, const Desc& weights);
  static WeightKind of(const WeightBlocks& blocks);

  GemmKernel kernel_in(const Kernels& kernels) const;

  ps_data_type_t type;
  bool is_quantized;  // it takes an s8 or u8 source, and keeps its sums in registers
  GemmKernel (*kernel)(const Kernels&);
  // The layout of B, which a reorder fills. In `order`, the axes of K follow `n_axis`.
  Desc (*pack_b)(const Desc& weights, const Order& order, int n_axis, int nr);
  // K is the last axis of `src`. It consists of runs of `run` values, each of which B pads to whole
  // K groups.
  std::optional<StagedOperand> (*prepare_a)(const WeightKind&, Request&, const Kernels&,
                                            const Desc& src, int64_t run);
  WeightBlocks blocks = {};
};

// The words of one K group in a column of B.
inline int words_per_group(const WeightBlocks& blocks) { return blocks.words * (1 + blocks.gated); }

// Gives weights of format `any` their packed layout. Returns whether they now have it.
bool resolve_packed(const WeightKind& kind, const Kernels& kernels, Desc& weights,
                    const Order& order, int n_axis);

// An argument in the layout `wanted`. Empty if it cannot be copied to that.
std::optional<StagedOperand> stage(Request& request, const Kernels& kernels, int role,
                                   const Desc& given, const Desc& wanted);

// The int8 kernel reads u8 in whole K groups, and so up to this far past a run, where B is 0.
constexpr int64_t kInt8Overread = 3;
void copy_as_u8(ps_data_type_t type, const uint8_t* from, int64_t count, uint8_t* to);
// PS_ARG_SRC as u8 with the same strides, for runs of `run` values.
StagedOperand stage_as_u8(Request& request, const Desc& src, int64_t run);
// Appends the K groups of a run that begins at `offset`. Returns false if 32 bits cannot reach
// them.
bool add_k_run(StagedOperand& a, int64_t offset, int64_t run);

}  // namespace primserve
