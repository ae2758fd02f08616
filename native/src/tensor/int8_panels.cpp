#include "tensor/int8_panels.h"

#include <cstring>

namespace primserve {
namespace {

int64_t panel_size(int64_t nr, int64_t groups) {
  constexpr int64_t kCacheLine = 64;
  return round_up((groups + 1) * nr * 4 + ceil_div(groups, 64) * 8, kCacheLine);
}

}  // namespace

Desc in_int8_panels(const Desc& weights, const Order& order, int n_axis, int nr) {
  Desc desc = dense_desc(shape(weights), ps_s8, order);
  desc.format = ps_byte_panels;
  ps_blocking_desc_t& layout = desc.layout_desc.blocking;
  layout.block_dims[n_axis] = nr;
  layout.block_dims[order.back()] = layout.strides[1][n_axis] = 4;
  int64_t step = nr * 4;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    if (*axis == n_axis) step = panel_size(nr, step / (nr * 4));
    const int64_t blocks = ceil_div(desc.dims[*axis], layout.block_dims[*axis]);
    layout.padding_dims[*axis] = int(blocks * layout.block_dims[*axis]);
    layout.strides[0][*axis] = step;
    step *= std::max<int64_t>(blocks, 1);
  }
  return desc;
}

Int8Panels::Int8Panels(const Desc& desc) {
  const ps_blocking_desc_t& layout = blocking(desc);
  for (int axis = 0; axis < desc.ndims; ++axis) {
    if (layout.block_dims[axis] == 1 || layout.strides[1][axis] != 4) continue;
    nr = layout.block_dims[axis];
    stride = layout.strides[0][axis];
  }
  for (int axis = 0; axis < desc.ndims; ++axis) {
    (layout.strides[0][axis] < stride ? groups : count) *=
        ceil_div(desc.dims[axis], layout.block_dims[axis]);
  }
  require(
      desc.data_type == ps_s8 && nr && stride == panel_size(nr, groups) && !layout.offset_padding,
      "only a primitive descriptor can lay out byte_panels");
}

void Int8Panels::write_compensation(void* data) const {
  for (int64_t index = 0; index < count; ++index) {
    int8_t* const panel = static_cast<int8_t*>(data) + index * stride;
    int8_t* const sums = panel + groups * nr * 4;
    uint8_t* const overflow_mask = reinterpret_cast<uint8_t*>(sums + nr * 4);
    std::memset(sums, 0, stride - groups * nr * 4);
    for (int64_t group = 0; group < groups; ++group) {
      const int8_t* weights = panel + group * nr * 4;
      int risky = 0;
      for (int64_t col = 0; col < nr; ++col) {
        const int8_t* four = weights + col * 4;
        const int first = four[0] + four[1], second = four[2] + four[3];
        // 255 times 128 fits, and no weight alone is larger.
        risky |= (std::abs(first) > 128) | (std::abs(second) > 128);
        uint32_t sum;
        std::memcpy(&sum, sums + col * 4, 4);
        sum += uint32_t(first + second);
        std::memcpy(sums + col * 4, &sum, 4);
      }
      overflow_mask[group / 8] |= uint8_t(risky << group % 8);
    }
  }
}

}  // namespace primserve
