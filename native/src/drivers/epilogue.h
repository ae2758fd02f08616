// Turns a bias and attributes into the kernels' epilogue.
#pragma once

#include <optional>

#include "core/primitive.h"

namespace primserve {

// A tensor that broadcasts to `output` is seen as a matrix: `col_axis` gives its columns, and the
// other axes, in logical order, its rows. This is its row stride, if it has just one.
std::optional<int64_t> row_stride(const Desc& tensor, const Desc& output, int col_axis);

// Whether the elements along an axis are neighbours in memory.
inline bool is_contiguous(const Desc& desc, int axis) {
  return is_plain(desc) && (desc.dims[axis] <= 1 || stride(desc, axis) == 1);
}

class EpiloguePlan {
 public:
  // Empty if the kernels cannot do it. A bias has one dimension, or those of dst.
  static std::optional<EpiloguePlan> make(const Attributes& attr, const Desc& bias, const Desc& dst,
                                          int col_axis);

  Epilogue bind(const Args& args) const;

  int64_t dst_stride() const { return dst_stride_; }

  // If so, partial sums cannot be kept in dst.
  bool reads_dst() const { return addend_role_ == PS_ARG_DST; }

  // Whether it reads a tensor that has a row for each of dst's.
  bool has_row_operands() const {
    return epilogue_.addend_stride || std::ranges::any_of(epilogue_.steps, &Step::row_stride);
  }

 private:
  bool add(const PostOp& post_op, int role, const Desc& dst, int col_axis);

  Epilogue epilogue_ = {};
  int64_t dst_stride_ = 0;
  // The arguments that fill in the epilogue's pointers; 0 for none.
  int bias_role_ = 0;
  int addend_role_ = 0;
  int step_roles_[PS_MAX_POST_OPS + 1] = {};
};

}  // namespace primserve
