// Nothing here fuses a multiply and an add, so every instruction set gives the same bits.
#include "kernels/int8_epilogue.h"

#include "kernels/convert.h"
#include "kernels/epilogue.h"
#include "kernels/math.h"
#include "kernels/quantization.h"

namespace primserve::PS_ISA {
namespace {

PS_INLINE Bits vector_at(const void* values, int64_t index) {
  return Bits(load_ints(static_cast<const int32_t*>(values) + index));
}

// What makes a vector of a panel's sums those of (source - zero point) * weight, plus the s32 bias.
PS_INLINE Bits compensation(const PanelSums& sums, const Output& out, int64_t row, int64_t left,
                            int col, int lanes) {
  const QuantParams& quant = out.epilogue->quant;
  const Bits bias = quant.bias ? Bits(load_ints(quant.bias + out.col + left + col, lanes)) : Bits{};
  const uint32_t factor = sums.offset - zero_point_of(quant, out.row + row);
  return vector_at(sums.weight_sums, col) * factor + bias;
}

PS_INLINE Vec column_scales(const QuantParams& quant, int64_t col, int lanes) {
  const Operand scales = quant.col_scales;
  return scales.varies ? load(scales.data + col, lanes) : splat(*scales.data);
}

// Writes `cols` of two vectors' worth of bytes in each row, from value(row, vector).
template <class Value>
PS_INLINE void write_bytes(const QuantParams& quant, uint8_t* dst, int rows, int cols,
                           Value value) {
  using Half = int32_t __attribute__((vector_size(sizeof(Ints) / 2)));
  const Int8Codec codec(quant.result);
  const int64_t stride = quant.dst_stride;
  const auto write = [&](int top, int bottom, int count) {
    const Ints bytes = codec.pack(value(top, 0), value(top, 1), value(bottom, 0), value(bottom, 1));
    Half first, second;
    __builtin_memcpy(&first, &bytes, sizeof first);
    __builtin_memcpy(&second, reinterpret_cast<const Half*>(&bytes) + 1, sizeof second);
    store_bytes(dst + top * stride, first, count);
    store_bytes(dst + bottom * stride, second, count);
  };
  const auto write_pairs = [&](int count) {
    for (int row = 0; row + 1 < rows; row += 2) write(row, row + 1, count);
  };
  cols >= 2 * kLanes ? write_pairs(2 * kLanes)
  : cols == kLanes   ? write_pairs(kLanes)
                     : write_pairs(cols);
  if (rows % 2) write(rows - 1, rows - 1, cols);
}

template <int Rows>
PS_INLINE void dequantize_rows(const PanelSums& sums, const Output& to, int top, int64_t left,
                               int col, int lanes, Bits shared, Vec scales) {
  const QuantParams& quant = to.epilogue->quant;
  Accumulators<Rows, 1> block{lanes};
  const auto raw = [&](int row) { return vector_at(sums.data, (top + row) * kNr + col); };
  if (quant.zero_point_stride && sums.weight_sums) {
    block.each([&](Vec& x, int row, int, int) {
      x = Vec(raw(row) + compensation(sums, to, top + row, left, col, lanes));
    });
  } else {
    block.each([&](Vec& x, int row, int, int) { x = Vec(raw(row) + shared); });
  }
  // An s32 result is stored as it is, since a float would lose its last digits.
  if (!quant.stores_sums) {
    if (sums.weight_sums)
      block.each([](Vec& x, int, int, int) { x = __builtin_convertvector(Ints(x), Vec); });
    const int64_t step = quant.row_scale_stride;
    const float* row_scales = quant.row_scales + (to.row + top) * step;
    block.each([&](Vec& x, int row, int, int) { x *= scales * row_scales[row * step]; });
    block.apply(to, top, left + col);
  }
  block.write(to, top, left + col);
}

}  // namespace

Int8Epilogue::Int8Epilogue(const Output& out, int rows, int64_t cols)
    : out_(out), rows_(rows), cols_(cols), path_(kStaged) {
  const Epilogue& e = *out.epilogue;
  const QuantParams& quant = e.quant;
  const Conversion& result = quant.result;
  if (result.type == ps_f32 || quant.stores_sums) {
    path_ = kInPlace;
    out_.stride = quant.dst_stride;
    out_.data = static_cast<float*>(quant.dst) + out.row * out_.stride + out.col;
  } else if (result.type != ps_s32 && !e.post_op_count && !e.addend && !result.rounds_down &&
             !quant.zero_point_stride && !quant.row_scale_stride && result.scale > 0) {
    path_ = kRequantize;
    inverse_ = 1 / result.scale;
    low_ = e.clamps ? e.low * inverse_ : -kInfinity;
    high_ = e.clamps ? e.high * inverse_ : kInfinity;
    // Saturating to a byte usually does what a ReLU or a ReLU6 would.
    const float lowest = float(-Int8Codec(result).zero);
    clamps_ = !(low_ < lowest + 0.5f && high_ > lowest + 254.5f);
  }
  staged_cols_ = path_ == kStaged ? kMaxInt8Rows / rows * kNr : 0;
}

void Int8Epilogue::finish(const PanelSums& sums, int64_t left) {
  const int64_t right = left + kNr < cols_ ? left + kNr : cols_;
  if (path_ == kRequantize && sums.weight_sums) return requantize(sums, left);
  if (path_ == kInPlace) {
    dequantize(sums, out_, left, right - left);
    if (right == cols_) apply_post_ops(out_, 0, rows_, cols_);
    return;
  }
  const QuantParams& quant = out_.epilogue->quant;
  const int64_t width = staged_cols_ ? staged_cols_ : kNr, first = left - left % width,
                size = quant.result.type == ps_s32 ? 4 : 1;
  const Output staged{staged_, width, out_.epilogue, out_.row, out_.col + first};
  const auto dst = [&](int row, int64_t col) {
    return static_cast<uint8_t*>(quant.dst) +
           ((out_.row + row) * quant.dst_stride + out_.col + col) * size;
  };
  for (int row = 0; out_.epilogue->adds_output && row < rows_; ++row) {
    convert_kernels.from_integers({quant.result.type, 1, 0, false}, dst(row, left),
                                  staged_ + row * width + left - first, right - left);
  }
  dequantize(sums, staged, left - first, right - left);
  if (right != cols_ && right != first + width) return;
  apply_post_ops(staged, 0, rows_, right - first);
  if (size != 1 || quant.result.rounds_down) {
    for (int row = 0; row < rows_; ++row)
      convert_kernels.to_integers(quant.result, staged_ + row * width, dst(row, first),
                                  right - first);
    return;
  }
  const float inverse = 1 / quant.result.scale;
  for (int64_t col = first; col < right; col += 2 * kLanes) {
    const float* values = staged_ + (col - first);
    write_bytes(quant, dst(0, col), rows_, int(right - col), [&](int row, int v) {
      return nan_as_zero(min(splat(256), load(values + row * width + v * kLanes) * inverse));
    });
  }
}

// All the scales become one for each column, so a result is round(sum * scale + bias) + zero point.
void Int8Epilogue::requantize(const PanelSums& sums, int64_t left) const {
  const Epilogue& e = *out_.epilogue;
  const QuantParams& quant = e.quant;
  for (int first = 0; first < kNr && left + first < cols_; first += 2 * kLanes) {
    const int cols = cols_ - left < kNr ? int(cols_ - left) - first : 2 * kLanes;
    Bits start[2] = {};
    Vec scale[2] = {}, bias[2] = {};
    PS_UNROLL for (int v = 0; v < 2; ++v) {
      const int col = first + v * kLanes, lanes = cols - v * kLanes;
      if (lanes <= 0) break;
      const int64_t at = out_.col + left + col;
      Vec factor = splat(e.scale * inverse_);
      if (e.scales) factor *= load(e.scales + at, lanes);
      start[v] = compensation(sums, out_, 0, left, col, lanes);
      scale[v] = column_scales(quant, at, lanes) * *quant.row_scales * factor;
      if (e.bias) bias[v] = load(e.bias + at, lanes) * factor;
    }
    const int32_t* data = static_cast<const int32_t*>(sums.data) + first;
    const auto value = [&](int row, int v) {
      const Bits sum = vector_at(data, row * kNr + v * kLanes) + start[v];
      return __builtin_convertvector(Ints(sum), Vec) * scale[v] + bias[v];
    };
    uint8_t* dst =
        static_cast<uint8_t*>(quant.dst) + out_.row * quant.dst_stride + out_.col + left + first;
    // With any real model's scales, no sum can give a NaN or a value that is too large to round.
    const Vec reach = (abs(scale[0]) + abs(scale[1])) * 0x1p31f + abs(bias[0]) + abs(bias[1]);
    if (!clamps_ && !nonzero_lanes(~(reach < 0x1p30f))) {
      write_bytes(quant, dst, rows_, cols, value);
      continue;
    }
    const Vec low = splat(low_), high = splat(high_ < 256 ? high_ : 256);
    write_bytes(quant, dst, rows_, cols,
                [&](int row, int v) { return nan_as_zero(min(high, max(low, value(row, v)))); });
  }
}

// Applies the scales of the source and the weights, and the part of the epilogue that runs in
// registers.
void Int8Epilogue::dequantize(const PanelSums& sums, const Output& to, int64_t left,
                              int64_t cols) const {
  for_each_vector(cols, [&](int64_t at, int lanes) {
    const int col = int(at);
    const Bits shared = sums.weight_sums ? compensation(sums, to, 0, left, col, lanes) : Bits{};
    const Vec scales = column_scales(to.epilogue->quant, to.col + left + col, lanes);
    int top = 0;
    for (; top + kMaxMr <= rows_; top += kMaxMr)
      dequantize_rows<kMaxMr>(sums, to, top, left, col, lanes, shared, scales);
    for (; top + 3 <= rows_; top += 3)
      dequantize_rows<3>(sums, to, top, left, col, lanes, shared, scales);
    for (; top < rows_; ++top) dequantize_rows<1>(sums, to, top, left, col, lanes, shared, scales);
  });
}

}  // namespace primserve::PS_ISA
