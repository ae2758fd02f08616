#include "tensor/scaled_sum.h"

#include <utility>

#include "tensor/copy.h"

namespace primserve {
namespace {

// A row shorter than this costs more in calls than a strided one costs in cache misses.
constexpr int64_t kShortRow = 32;

Desc scales_desc(const ScaledSum& op) {
  Shape strides(op.dst.ndims);
  for (int64_t axis = op.dst.ndims - 1, step = 1; axis >= 0; --axis) {
    if (op.mask >> axis & 1) strides[axis] = std::exchange(step, step * op.dst.dims[axis]);
  }
  return strided_desc(shape(op.dst), ps_f32, strides);
}

LoopNest::Loop take_row(LoopNest& nest) {
  const auto& loops = nest.loops();
  for (size_t i = loops.size(); i-- > 0;) {
    if (loops[i].size >= kShortRow) return nest.take(i);
  }
  return nest.take_innermost();
}

}  // namespace

Runner plan_scaled_sum(const ScaledSum& op, int threads) {
  struct Source {
    int role;
    size_t operand;
    int64_t size;
    RowConverter load;
    float scale;
  };
  // Terms of one layout share an operand, so that there may be any number of them.
  std::vector<Desc> operands = {op.dst, scales_desc(op)};
  std::vector<Source> sources;
  for (const auto& [role, desc, scale] : op.terms) {
    size_t operand = 0;
    while (operand < operands.size() && !same_layout(operands[operand], desc)) ++operand;
    if (operand == operands.size()) operands.push_back(desc);
    sources.push_back(
        {role, operand, size_of(desc.data_type), row_converter(desc.data_type, ps_f32), scale});
  }
  if (!blocks_agree(operands)) return {};
  std::vector<std::pair<Region, LoopNest::Loop>> parts;
  for (Region& region : regions_over(operands)) {
    const LoopNest::Loop row = take_row(region.nest);
    parts.emplace_back(std::move(region), row);
  }
  const RowConverter store = row_converter(ps_f32, op.dst.data_type);
  return [=, size = size_of(op.dst.data_type)](const Args& args) {
    for (const auto& part : parts) {
      const Offsets &origin = part.first.origin, &steps = part.second.strides;
      const auto sum_row = [&](const Offsets& at, int64_t count) {
        float sum[kChunkInL1], term[kChunkInL1];
        const auto load = [&](const Source& source, float* to) {
          const size_t o = source.operand;
          source.load(args.get<std::byte>(source.role) + (origin[o] + at[o]) * source.size,
                      steps[o], to, 1, count);
          for (int64_t i = 0; source.scale != 1 && i < count; ++i) to[i] *= source.scale;
        };
        load(sources[0], sum);
        if (!op.scales.empty()) {
          const float* scales = op.scales.data() + origin[1] + at[1];
          for (int64_t i = 0; i < count; ++i) sum[i] *= scales[i * steps[1]];
        }
        for (size_t s = 1; s < sources.size(); ++s) {
          load(sources[s], term);
          for (int64_t i = 0; i < count; ++i) sum[i] += term[i];
        }
        for (int64_t i = 0; op.shift != 0 && i < count; ++i) sum[i] += op.shift;
        for (int64_t i = 0; op.rounds_down && i < count; ++i) sum[i] = std::floor(sum[i]);
        store(sum, 1, args.get<std::byte>(PS_ARG_DST) + (origin[0] + at[0]) * size, steps[0],
              count);
      };
      part.first.nest.for_each_chunk(threads, part.second, kChunkInL1, int64_t(sources.size()),
                                     sum_row);
    }
  };
}

}  // namespace primserve
