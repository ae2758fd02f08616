#include "tensor/loop_nest.h"

namespace primserve {

LoopNest::LoopNest(std::vector<Loop> loops) {
  std::erase_if(loops, [](const Loop& loop) { return loop.size == 1; });
  std::ranges::stable_sort(loops, std::greater(), [](const Loop& loop) { return loop.strides[0]; });
  for (const Loop& loop : loops) {
    Offsets span = {};
    advance(span, loop, loop.size);
    if (!loops_.empty() && loops_.back().strides == span) {
      loops_.back() = {loops_.back().size * loop.size, loop.strides};
    } else {
      loops_.push_back(loop);
    }
  }
}

LoopNest LoopNest::over(const std::vector<Desc>& tensors) {
  std::vector<Loop> loops(tensors[0].ndims);
  for (int axis = 0; axis < tensors[0].ndims; ++axis) {
    loops[axis].size = tensors[0].dims[axis];
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (tensors[i].dims[axis] > 1) loops[axis].strides[i] = stride(tensors[i], axis);
    }
  }
  return LoopNest(std::move(loops));
}

LoopNest::Loop LoopNest::take(size_t index) {
  const Loop loop = loops_[index];
  loops_.erase(loops_.begin() + index);
  return loop;
}

int64_t LoopNest::size() const {
  int64_t iterations = 1;
  for (const Loop& loop : loops_) iterations *= loop.size;
  return iterations;
}

}  // namespace primserve
