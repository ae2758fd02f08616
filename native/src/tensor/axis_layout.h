// A dense tensor with some of its axes merged into one, along which softmax and the reductions run.
#pragma once

#include <optional>

#include "kernels/reduce.h"
#include "platform/thread_pool.h"
#include "tensor/descriptor.h"

namespace primserve {

// The tensor is [outer][count][inner] in memory, and `count` is the merged axis.
struct AxisLayout {
  // Bit i of `axes` selects axis i. Empty unless those axes are neighbours in memory.
  static std::optional<AxisLayout> of(const Desc& desc, unsigned axes) {
    if (!is_dense(desc)) return {};
    AxisLayout layout;
    for (int axis : order_of(desc)) {
      const int64_t size = desc.dims[axis];
      if (size == 1) continue;
      if (axes >> axis & 1) {
        if (layout.inner != 1) return {};
        layout.count *= size;
      } else {
        (layout.count == 1 ? layout.outer : layout.inner) *= size;
      }
    }
    if (layout.count == 1) std::swap(layout.outer, layout.inner);
    return layout;
  }

  // Calls body(offset of the values, offset of their results, axes).
  template <class Body>
  void for_each(int threads, const Body& body) const {
    // One cache line of columns, and a whole number of vectors on every instruction set.
    constexpr int64_t kColumns = 16;
    const int64_t blocks = ceil_div(inner, kColumns);
    parallel_ranges(threads, outer * blocks, count * std::min(inner, kColumns),
                    [&](Range part, int) {
                      for (int64_t item = part.begin; item < part.end; ++item) {
                        const int64_t index = item / blocks;
                        const Range cols = piece(inner, kColumns, item % blocks);
                        body(index * count * inner + cols.begin, index * inner + cols.begin,
                             Axes{count, inner, cols.size()});
                      }
                    });
  }

  int64_t outer = 1;
  int64_t count = 1;
  int64_t inner = 1;
};

}  // namespace primserve
