// The rows of a matmul that its caller flags as wanted.
#pragma once

#include <optional>
#include <span>

#include "core/primitive.h"

namespace primserve {

class LiveRows {
 public:
  LiveRows() = default;  // all of them
  LiveRows(Request& request, int64_t flag_stride, int64_t rows)
      : flag_stride_(flag_stride), rows_(rows), scratch_(request.reserve_scratch<Range>(rows)) {}

  // For GemmShape::strips.
  std::optional<std::span<const Range>> strips(const Args& args, int tile_rows) const;

 private:
  std::optional<int64_t> flag_stride_;
  int64_t rows_ = 0;
  int64_t scratch_ = 0;
};

}  // namespace primserve
