#include "core/byte_panels.h"

#include <cstring>

namespace primserve {
namespace {

int64_t panel_size(int64_t cols, int64_t steps) {
  constexpr int64_t kCacheLine = 64;
  return round_up((steps + 1) * cols * 4 + ceil_div(steps, 64) * 8, kCacheLine);
}

}  // namespace

Desc in_byte_panels(const Desc& weights, const Order& order, int outputs, int cols) {
  Desc desc = dense_desc(shape(weights), ps_s8, order);
  desc.format = ps_byte_panels;
  ps_blocking_desc_t& layout = desc.layout_desc.blocking;
  layout.block_dims[outputs] = cols;
  layout.block_dims[order.back()] = layout.strides[1][outputs] = 4;
  int64_t step = cols * 4;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    if (*axis == outputs) step = panel_size(cols, step / (cols * 4));
    const int64_t blocks = ceil_div(desc.dims[*axis], layout.block_dims[*axis]);
    layout.padding_dims[*axis] = int(blocks * layout.block_dims[*axis]);
    layout.strides[0][*axis] = step;
    step *= std::max<int64_t>(blocks, 1);
  }
  return desc;
}

BytePanels::BytePanels(const Desc& desc) {
  const ps_blocking_desc_t& layout = blocking(desc);
  for (int axis = 0; axis < desc.ndims; ++axis) {
    if (layout.block_dims[axis] == 1 || layout.strides[1][axis] != 4) continue;
    cols = layout.block_dims[axis];
    stride = layout.strides[0][axis];
  }
  for (int axis = 0; axis < desc.ndims; ++axis) {
    (layout.strides[0][axis] < stride ? steps : count) *=
        ceil_div(desc.dims[axis], layout.block_dims[axis]);
  }
  require(desc.data_type == ps_s8 && cols && stride == panel_size(cols, steps) &&
              !layout.offset_padding,
          "only a primitive descriptor can lay out byte_panels");
}

void BytePanels::write_notes(void* data) const {
  for (int64_t index = 0; index < count; ++index) {
    int8_t* const panel = static_cast<int8_t*>(data) + index * stride;
    int8_t* const sums = panel + steps * cols * 4;
    uint8_t* const flags = reinterpret_cast<uint8_t*>(sums + cols * 4);
    std::memset(sums, 0, stride - steps * cols * 4);
    for (int64_t step = 0; step < steps; ++step) {
      const int8_t* weights = panel + step * cols * 4;
      int risky = 0;
      for (int64_t col = 0; col < cols; ++col) {
        const int8_t* four = weights + col * 4;
        const int first = four[0] + four[1], second = four[2] + four[3];
        // 255 times 128 fits, and no weight alone is larger.
        risky |= (std::abs(first) > 128) | (std::abs(second) > 128);
        uint32_t sum;
        std::memcpy(&sum, sums + col * 4, 4);
        sum += uint32_t(first + second);
        std::memcpy(sums + col * 4, &sum, 4);
      }
      flags[step / 8] |= uint8_t(risky << step % 8);
    }
  }
}

}  // namespace primserve
