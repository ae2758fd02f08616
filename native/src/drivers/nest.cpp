#include "drivers/nest.h"

namespace primserve {

Nest::Nest(std::vector<Loop> loops) {
  std::erase_if(loops, [](const Loop& loop) { return loop.extent == 1; });
  std::ranges::stable_sort(loops, std::greater(), [](const Loop& loop) { return loop.strides[0]; });
  for (const Loop& loop : loops) {
    Offsets span = {};
    advance(span, loop, loop.extent);
    if (!loops_.empty() && loops_.back().strides == span) {
      loops_.back() = {loops_.back().extent * loop.extent, loop.strides};
    } else {
      loops_.push_back(loop);
    }
  }
}

Nest Nest::over(const std::vector<Desc>& tensors) {
  std::vector<Loop> loops(tensors[0].ndims);
  for (int axis = 0; axis < tensors[0].ndims; ++axis) {
    loops[axis].extent = tensors[0].dims[axis];
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (tensors[i].dims[axis] > 1) loops[axis].strides[i] = stride(tensors[i], axis);
    }
  }
  return Nest(std::move(loops));
}

Nest::Loop Nest::take(size_t index) {
  const Loop loop = loops_[index];
  loops_.erase(loops_.begin() + index);
  return loop;
}

int64_t Nest::size() const {
  int64_t iterations = 1;
  for (const Loop& loop : loops_) iterations *= loop.extent;
  return iterations;
}

}  // namespace primserve
