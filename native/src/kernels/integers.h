// What comes before and after the epilogue, for operands and results that are integers.
// Nothing here fuses a multiply and an add, so every instruction set gives the same bits.
#pragma once

#include "kernels/epilogue.h"

namespace primserve::PS_ISA {

// Of the source as the kernels read it: unsigned.
PS_INLINE int zero_of(const Integers& integers, int64_t row) {
  return (integers.zeros ? integers.zeros[row * integers.zero_step] : 0) ^ integers.flip;
}

// Reads `count` bytes and no more.
PS_INLINE Ints load_bytes(const uint8_t* source, int count) {
  if (__builtin_expect(count >= kLanes, 1)) return load_bytes(source);
  uint8_t some[kLanes] = {};
  __builtin_memcpy(some, source, count);
  return load_bytes(some);
}

// Applies the scales of the source and the weights to a block at (top, left) of the output.
template <int Rows, int Vectors>
PS_INLINE void dequantize(Accumulators<Rows, Vectors>& block, const Output& out, int64_t top,
                          int64_t left) {
  const Integers& integers = *out.epilogue->integers;
  const Operand cols = integers.col_scales;
  Accumulators<1, Vectors> scales{block.last_lanes};
  scales.each([&](Vec& x, int, int col, int lanes) {
    x = cols.varies ? load(cols.data + out.col + left + col, lanes) : splat(*cols.data);
  });
  const auto apply = [&](int64_t step) {
    block.each([&](Vec& x, int row, int col, int) {
      x *= scales.values[0][col / kLanes] * integers.row_scales[(out.row + top + row) * step];
    });
  };
  integers.scale_step ? apply(integers.scale_step) : apply(0);
}

// Calls body(output, first column, columns) to fill rows from `top`, and finishes them. Results
// that are to be integers pass through floats on the stack, a few columns at a time.
template <class Body>
PS_INLINE void through_floats(const Output& out, int64_t top, int rows, int64_t cols, Body body) {
  const Integers& integers = *out.epilogue->integers;
  const int64_t first_row = out.row + top, stride = integers.dst_stride;
  const int64_t size = integers.result.type == ps_s8 || integers.result.type == ps_u8 ? 1 : 4;
  uint8_t* const dst = static_cast<uint8_t*>(integers.dst) + (first_row * stride + out.col) * size;
  if (integers.result.type == ps_f32 || integers.stores_sums) {
    const Output direct{reinterpret_cast<float*>(dst), stride, out.epilogue, first_row, out.col};
    body(direct, 0, cols);
    return finish_steps(direct, 0, rows, cols);
  }
  // Whole tiles on every instruction set, and 8 KB for their most rows.
  constexpr int64_t kCols = 256;
  alignas(Vec) float floats[kTileRows * kCols];
  for (int64_t first = 0; first < cols; first += kCols) {
    const int64_t count = cols - first < kCols ? cols - first : kCols;
    const Output staged{floats, kCols, out.epilogue, first_row, out.col + first};
    const auto row_at = [&](int row) { return dst + (row * stride + first) * size; };
    for (int row = 0; out.epilogue->adds_output && row < rows; ++row) {
      from_integers({integers.result.type, 1, 0, false}, row_at(row), floats + row * kCols, count);
    }
    body(staged, first, count);
    finish_steps(staged, 0, rows, count);
    for (int row = 0; row < rows; ++row)
      to_integers(integers.result, floats + row * kCols, row_at(row), count);
  }
}

}  // namespace primserve::PS_ISA
