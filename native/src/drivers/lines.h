// A dense tensor as lines along some of its axes: what softmax and the reductions work on.
#pragma once

#include <optional>

#include "core/memory.h"
#include "core/threads.h"
#include "kernels/kernels.h"

namespace primserve {

// The tensor is [outer][count][inner] in memory, and lines run along the middle.
struct LineLayout {
  // Bit i of `axes` selects axis i. Empty unless those axes are neighbours in memory.
  static std::optional<LineLayout> of(const Desc& desc, unsigned axes) {
    if (!is_dense(desc)) return {};
    LineLayout layout;
    for (int axis : order_of(desc)) {
      const int64_t extent = desc.dims[axis];
      if (extent == 1) continue;
      if (axes >> axis & 1) {
        if (layout.inner != 1) return {};
        layout.count *= extent;
      } else {
        (layout.count == 1 ? layout.outer : layout.inner) *= extent;
      }
    }
    if (layout.count == 1) std::swap(layout.outer, layout.inner);
    return layout;
  }

  // Calls body(offset of the lines, offset of their results, lines).
  template <class Body>
  void for_each(int threads, const Body& body) const {
    // One cache line of columns, and a whole number of vectors on every instruction set.
    constexpr int64_t kColumns = 16;
    const int64_t blocks = ceil_div(inner, kColumns);
    parallel_ranges(threads, outer * blocks, count * std::min(inner, kColumns),
                    [&](Range part, int) {
                      for (int64_t item = part.begin; item < part.end; ++item) {
                        const int64_t slab = item / blocks;
                        const Range cols = piece(inner, kColumns, item % blocks);
                        body(slab * count * inner + cols.begin, slab * inner + cols.begin,
                             Lines{count, inner, cols.size()});
                      }
                    });
  }

  int64_t outer = 1;
  int64_t count = 1;
  int64_t inner = 1;
};

}  // namespace primserve
