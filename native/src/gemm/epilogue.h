// Turns a bias and attributes into the kernels' epilogue.
#pragma once

#include <optional>

#include "core/primitive.h"
#include "kernels/output.h"
#include "tensor/layout.h"

namespace primserve {

class EpiloguePlan {
 public:
  // Empty if the kernels cannot do it. A bias has one dimension, or those of dst. With `by_rows`,
  // the scale and zero point of an s8 or u8 source may vary from row to row.
  static std::optional<EpiloguePlan> make(const Attributes& attr, const Desc& src, const Desc& bias,
                                          const Desc& dst, int col_axis, bool by_rows = false);

  Epilogue bind(const Args& args) const;
  // A quantised output has no data, since its epilogue says where the results go.
  Output output(const Args& args, const Epilogue& bound) const {
    return {bound.is_quantized ? nullptr : args.get(PS_ARG_DST), dst_stride_, &bound, 0, 0};
  }

  int64_t dst_stride() const { return dst_stride_; }

  // Whether dst cannot hold partial sums.
  bool needs_whole_k() const { return epilogue_.is_quantized || epilogue_.adds_output; }

  // Whether it reads a tensor that has a row for each of dst's.
  bool has_row_operands() const {
    return epilogue_.addend_stride ||
           std::ranges::any_of(epilogue_.post_ops, &PostOpArgs::row_stride);
  }

  // Whether it reads a tensor, other than the bias, that has a value for each column.
  bool has_column_operands() const {
    return addend_role_ || std::ranges::any_of(epilogue_.post_ops, [](const PostOpArgs& op) {
             return op.operand.varies;
           });
  }

 private:
  bool plan_f32(const Attributes& attr, const Desc& bias, const Desc& dst, int col_axis);
  bool plan_int8(const Attributes& attr, const Desc& src, const Desc& bias, const Desc& dst,
                 int col_axis, bool by_rows);
  bool add(const PostOp& post_op, int role, const Desc& dst, int col_axis);

  Epilogue epilogue_ = {};
  int64_t dst_stride_ = 0;
  // The arguments that fill in the epilogue's pointers; 0 for none.
  int bias_role_ = 0;
  int addend_role_ = 0;
  int post_op_roles_[PS_MAX_POST_OPS + 1] = {};
  bool has_s32_bias_ = false;
  std::vector<float> output_scales_;  // if there is one for each column
};

}  // namespace primserve
