// The one way from accumulators to results, shared by every kernel that has accumulators.
#pragma once

#include "kernels/elementwise.h"
#include "kernels/entries.h"

namespace primserve::PS_ISA {

// A block of accumulators, whose last vector in each row has only `last_lanes` in use.
template <int Rows, int Vectors>
struct Accumulators {
  // Calls body(accumulator, row, col, lanes) for each.
  template <class Body>
  PS_INLINE void each(Body body) {
    PS_UNROLL for (int row = 0; row < Rows; ++row) {
      if (row == rows) break;
      PS_UNROLL for (int v = 0; v < Vectors; ++v) {
        body(values[row][v], row, v * kLanes, v == Vectors - 1 ? last_lanes : kLanes);
      }
    }
  }

  // Applies the part of the epilogue that runs in registers, to a block at (top, left) of the
  // output.
  PS_INLINE void apply(const Output& out, int64_t top, int64_t left) {
    if (const Epilogue* epilogue = out.epilogue) {
      if (epilogue->bias) {
        const float* bias = epilogue->bias + out.col + left;
        each([&](Vec& x, int, int col, int lanes) { x += load(bias + col, lanes); });
      }
      if (const float scale = epilogue->scale; scale != 1) {
        each([&](Vec& x, int, int, int) { x *= scale; });
      }
      if (epilogue->scales) {
        const float* scales = epilogue->scales + out.col + left;
        each([&](Vec& x, int, int col, int lanes) { x *= load(scales + col, lanes); });
      }
      if (epilogue->addend) {
        const bool is_staged = epilogue->is_quantized && epilogue->adds_output;
        const int64_t stride = is_staged ? out.stride : epilogue->addend_stride;
        const float* addend = is_staged
                                  ? out.data + top * stride + left
                                  : epilogue->addend + (out.row + top) * stride + out.col + left;
        const Vec scale = splat(epilogue->addend_scale);
        each([&](Vec& x, int row, int col, int lanes) {
          x += load(addend + row * stride + col, lanes) * scale;
        });
      }
      if (epilogue->clamps) {
        const Vec low = splat(epilogue->low), high = splat(epilogue->high);
        each([&](Vec& x, int, int, int) { x = min(high, max(low, x)); });
      }
    }
  }

  PS_INLINE void write(const Output& out, int64_t top, int64_t left) {
    const int64_t stride = out.stride;
    float* dst = out.data + top * stride + left;
    each([&](Vec& x, int row, int col, int lanes) { store(dst + row * stride + col, x, lanes); });
  }

  PS_INLINE void finish(const Output& out, int64_t top, int64_t left) {
    apply(out, top, left);
    write(out, top, left);
  }

  int last_lanes;
  Vec values[Rows][Vectors] = {};
  int rows = Rows;  // in use
};

// Applies the rest of the epilogue to stored rows [top, top + rows) of the output.
inline void apply_post_ops(const Output& out, int64_t top, int64_t rows, int64_t cols) {
  if (!out.epilogue || !out.epilogue->post_op_count) return;
  float* const data = out.data + top * out.stride;
  for (int i = 0; i < out.epilogue->post_op_count; ++i) {
    const PostOpArgs& op = out.epilogue->post_ops[i];
    if (!op.operand.data) {
      elementwise_kernels.eltwise_rows(op, data, data, rows, cols, out.stride);
      continue;
    }
    const bool varies = op.operand.varies;
    const float* const operand =
        op.operand.data + (out.row + top) * op.row_stride + (varies ? out.col : 0);
    elementwise_kernels.binary_rows(op.alg, {data, true, out.stride},
                                    {operand, varies, op.row_stride}, data, out.stride, rows, cols);
  }
}

}  // namespace primserve::PS_ISA
