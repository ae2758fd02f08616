// What a kernel does with its sums before it stores them.
#pragma once

#include "kernels/kernels.h"

namespace primserve {

// A row of values, or one value repeated.
struct Operand {
  const float* data;
  bool varies;
};

// An eltwise operation, or a binary one whose operand's row r begins at data + r * row_stride.
struct PostOpArgs {
  ps_alg_kind_t alg;
  float alpha;
  float beta;
  float scale;
  Operand operand;
  int64_t row_stride;
};

// Between floats and integers: value = scale * (integer - zero).
struct Conversion {
  ps_data_type_t type;
  float scale;
  int zero;
  bool rounds_down;
  bool by_reciprocal = false;  // quicker than dividing, and one more rounding
};

// For an s8 or u8 source. Before the epilogue, the sum of (source - zero point) * weight, plus the
// bias, is multiplied by the scales of its row and column. After it, the result is converted.
struct QuantParams {
  int flip;                    // 128 for s8, which an exclusive or with it turns into u8
  const uint8_t* zero_points;  // NULL for 0
  int64_t zero_point_stride;   // from row to row
  const int32_t* bias;
  const float* row_scales;
  int64_t row_scale_stride;
  Operand col_scales;
  bool stores_sums;  // as they are, in s32
  Conversion result;
  void* dst;  // in place of Output::data
  int64_t dst_stride;
};

// What turns accumulators into results, for an output seen as rows and columns.
struct Epilogue {
  // In registers: clamp(scale * (accumulator + bias) + addend_scale * addend).
  const float* bias;
  float scale;
  const float* scales;  // one for each column, if any
  bool adds_output;     // the addend is what the output holds
  const float* addend;
  int64_t addend_stride;
  float addend_scale;
  bool clamps;
  float low;
  float high;
  // Then on the stored block, while it is in L1. A bias that is not per column is a post-op too.
  int post_op_count;
  PostOpArgs post_ops[PS_MAX_POST_OPS + 1];
  bool is_quantized;
  QuantParams quant;
};

// Where a block of results goes. `row` and `col` place it among the epilogue's operands.
struct Output {
  float* data;
  int64_t stride;
  const Epilogue* epilogue;  // NULL stores the accumulators as they are
  int64_t row;
  int64_t col;
};

}  // namespace primserve
