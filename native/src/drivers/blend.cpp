#include "drivers/blend.h"

#include <utility>

#include "drivers/copy.h"

namespace primserve {
namespace {

// A row shorter than this costs more in calls than a strided one costs in cache misses.
constexpr int64_t kShortRow = 32;

Desc scales_desc(const Blend& blend) {
  Shape strides(blend.dst.ndims);
  for (int64_t axis = blend.dst.ndims - 1, step = 1; axis >= 0; --axis) {
    if (blend.mask >> axis & 1) strides[axis] = std::exchange(step, step * blend.dst.dims[axis]);
  }
  return strided_desc(shape(blend.dst), ps_f32, strides);
}

Nest::Loop take_row(Nest& nest) {
  const auto& loops = nest.loops();
  for (size_t i = loops.size(); i-- > 0;) {
    if (loops[i].extent >= kShortRow) return nest.take(i);
  }
  return nest.take_innermost();
}

}  // namespace

Runner plan_blend(const Blend& blend, int threads) {
  struct Source {
    int role;
    size_t operand;
    int64_t size;
    RowConverter load;
    float scale;
  };
  // Terms of one layout share an operand, so that there may be any number of them.
  std::vector<Desc> operands = {blend.dst, scales_desc(blend)};
  std::vector<Source> sources;
  for (const auto& [role, desc, scale] : blend.terms) {
    size_t operand = 0;
    while (operand < operands.size() && !same_layout(operands[operand], desc)) ++operand;
    if (operand == operands.size()) operands.push_back(desc);
    sources.push_back(
        {role, operand, size_of(desc.data_type), row_converter(desc.data_type, ps_f32), scale});
  }
  if (!blocks_agree(operands)) return {};
  std::vector<std::pair<Box, Nest::Loop>> parts;
  for (Box& box : boxes_over(operands)) {
    const Nest::Loop row = take_row(box.nest);
    parts.emplace_back(std::move(box), row);
  }
  const RowConverter store = row_converter(ps_f32, blend.dst.data_type);
  return [=, size = size_of(blend.dst.data_type)](const Args& args) {
    for (const auto& part : parts) {
      const Offsets &origin = part.first.origin, &steps = part.second.strides;
      const auto blend_row = [&](const Offsets& at, int64_t count) {
        float sum[kPieceInL1], term[kPieceInL1];
        const auto load = [&](const Source& source, float* to) {
          const size_t o = source.operand;
          source.load(args.get<std::byte>(source.role) + (origin[o] + at[o]) * source.size,
                      steps[o], to, 1, count);
          for (int64_t i = 0; source.scale != 1 && i < count; ++i) to[i] *= source.scale;
        };
        load(sources[0], sum);
        if (!blend.scales.empty()) {
          const float* scales = blend.scales.data() + origin[1] + at[1];
          for (int64_t i = 0; i < count; ++i) sum[i] *= scales[i * steps[1]];
        }
        for (size_t s = 1; s < sources.size(); ++s) {
          load(sources[s], term);
          for (int64_t i = 0; i < count; ++i) sum[i] += term[i];
        }
        for (int64_t i = 0; blend.shift != 0 && i < count; ++i) sum[i] += blend.shift;
        for (int64_t i = 0; blend.rounds_down && i < count; ++i) sum[i] = std::floor(sum[i]);
        store(sum, 1, args.get<std::byte>(PS_ARG_DST) + (origin[0] + at[0]) * size, steps[0],
              count);
      };
      part.first.nest.for_each_piece(threads, part.second, kPieceInL1, int64_t(sources.size()),
                                     blend_row);
    }
  };
}

}  // namespace primserve
