#include "tensor/regions.h"

#include "tensor/layout.h"

namespace primserve {
namespace {

// 1, and the sizes of all blocks along an axis, rising.
Shape steps_along(const std::vector<Desc>& tensors, int axis) {
  Shape steps = {1};
  for (const Desc& tensor : tensors) {
    for (int64_t size : blocks_along(tensor, axis)) {
      const auto place = std::ranges::lower_bound(steps, size);
      if (place == steps.end() || *place != size) steps.insert(place, size);
    }
  }
  return steps;
}

std::vector<Region> cut(const std::vector<Desc>& tensors, const std::vector<Range>& ranges) {
  struct Draft {
    Offsets origin = {};
    std::vector<LoopNest::Loop> loops;
  };
  std::vector<Draft> drafts(1);
  for (int axis = 0; axis < tensors[0].ndims; ++axis) {
    const auto offsets = [&](int64_t index) {
      Offsets all = {};
      for (size_t i = 0; i < tensors.size(); ++i) all[i] = offset_along(tensors[i], axis, index);
      return all;
    };
    const Shape steps = steps_along(tensors, axis);
    std::vector<Draft> longer;
    for (int64_t at = ranges[axis].begin, end = ranges[axis].end; at < end;) {
      // The largest blocks that start here and fit, up to the edge of a still larger one.
      size_t level = steps.size() - 1;
      while (at % steps[level] || at + steps[level] > end) --level;
      const int64_t edge = level + 1 < steps.size() ? round_up(at + 1, steps[level + 1]) : end;
      const int64_t count = (std::min(edge, end) - at) / steps[level];
      for (Draft draft : drafts) {
        LoopNest::advance(draft.origin, {1, offsets(at)}, 1);
        for (size_t i = 0; i <= level; ++i) {
          draft.loops.push_back({i == level ? count : steps[i + 1] / steps[i], offsets(steps[i])});
        }
        longer.push_back(std::move(draft));
      }
      at += count * steps[level];
    }
    drafts = std::move(longer);
  }
  std::vector<Region> regions;
  for (Draft& draft : drafts) regions.push_back({draft.origin, LoopNest(std::move(draft.loops))});
  return regions;
}

std::vector<Range> whole(const int* sizes, int rank) {
  std::vector<Range> ranges;
  for (int axis = 0; axis < rank; ++axis) ranges.push_back({0, sizes[axis]});
  return ranges;
}

}  // namespace

bool blocks_agree(const std::vector<Desc>& tensors) {
  size_t loops = 0;
  for (int axis = 0; axis < tensors[0].ndims; ++axis) {
    const Shape steps = steps_along(tensors, axis);
    if (std::ranges::adjacent_find(steps, [](int64_t a, int64_t b) { return b % a != 0; }) !=
        steps.end())
      return false;
    loops += steps.size();
  }
  return tensors.size() <= kMaxOperands && loops <= PS_MAX_NDIMS + 2;
}

std::vector<Region> regions_over(const std::vector<Desc>& tensors) {
  return cut(tensors, whole(tensors[0].dims, tensors[0].ndims));
}

std::vector<Region> padding_regions(const Desc& desc) {
  std::vector<Region> regions;
  if (!has_padding(desc)) return regions;
  std::vector<Range> ranges = whole(blocking(desc).padding_dims, desc.ndims);
  for (int axis = 0; axis < desc.ndims; ++axis) {
    ranges[axis].begin = desc.dims[axis];
    for (Region& region : cut({desc}, ranges)) regions.push_back(std::move(region));
    ranges[axis] = {0, desc.dims[axis]};
  }
  return regions;
}

}  // namespace primserve
