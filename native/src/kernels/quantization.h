// What comes before and after the epilogue, for quantised operands and results.
// Nothing here fuses a multiply and an add, so every instruction set gives the same bits.
#pragma once

#include "kernels/convert.h"
#include "kernels/epilogue.h"

namespace primserve::PS_ISA {

// The zero point of a row of the source, which the kernels read as u8.
PS_INLINE int zero_point_of(const QuantParams& quant, int64_t row) {
  return (quant.zero_points ? quant.zero_points[row * quant.zero_point_stride] : 0) ^ quant.flip;
}

PS_INLINE Ints load_ints(const void* source, int lanes = kLanes) {
  return Ints(load(static_cast<const float*>(source), lanes));
}

// Reads `count` bytes and no more.
PS_INLINE Ints load_bytes(const uint8_t* source, int count) {
  if (__builtin_expect(count >= kLanes, 1)) return load_bytes(source);
  Ints some = {};
  if (count % 4 == 0) {
    some = load_ints(source, count / 4);
  } else {
    __builtin_memcpy(&some, source, count);
  }
  return load_bytes(reinterpret_cast<const uint8_t*>(&some));
}

// Writes the first `count` of `Size` bytes.
template <int Size>
PS_INLINE void store_bytes(uint8_t* destination, const void* bytes, int count) {
  if (__builtin_expect(count >= Size, 1)) return void(__builtin_memcpy(destination, bytes, Size));
  if (count == Size / 2) return void(__builtin_memcpy(destination, bytes, Size / 2));
  Vec some = {};
  __builtin_memcpy(&some, bytes, Size);
  if (count % 4 == 0) return store_partial(reinterpret_cast<float*>(destination), some, count / 4);
  __builtin_memcpy(destination, &some, count);
}

PS_INLINE Vec nan_as_zero(Vec x) { return x == x ? x : Vec{}; }

// Converts between s8 or u8 and floats, less the zero point. An s8 is a u8 with its top bit
// flipped.
struct Int8Codec {
  PS_INLINE explicit Int8Codec(const Conversion& how)
      : flip(how.type == ps_s8 ? 128 : 0), zero(how.zero + flip) {}
  PS_INLINE Int8Codec(int flip, int zero) : flip(flip), zero(zero) {}

  // Or-ing a value into the low bits of 2^23 makes it a float without a conversion instruction.
  PS_INLINE Vec read(const uint8_t* source, int count) const {
    return Vec(load_bytes(source, count) ^ (Ints(splat(0x1p23f)) | flip)) - (0x1p23f + float(zero));
  }

  // Of numbers below 2^31.
  PS_INLINE Ints pack(Vec a, Vec b, Vec c, Vec d) const {
    return to_bytes(a, b, c, d, zero) ^ int32_t(flip * 0x01010101u);
  }

  PS_INLINE Ints bytes(Vec a, Vec b, Vec c, Vec d) const {
    const auto capped = [](Vec x) { return min(x, splat(256)); };
    return pack(capped(a), capped(b), capped(c), capped(d));
  }

  int flip;
  int zero;
};

// Applies the scales of the source and the weights to a block of the output, from column `left`.
template <int Rows, int Vectors>
PS_INLINE void dequantize(Accumulators<Rows, Vectors>& block, const Output& out, int64_t left) {
  const QuantParams& quant = out.epilogue->quant;
  const Operand cols = quant.col_scales;
  Accumulators<1, Vectors> scales{block.last_lanes};
  scales.each([&](Vec& x, int, int col, int lanes) {
    x = cols.varies ? load(cols.data + out.col + left + col, lanes) : splat(*cols.data);
  });
  const auto apply = [&](int64_t step) {
    block.each([&](Vec& x, int row, int col, int) {
      x *= scales.values[0][col / kLanes] * quant.row_scales[(out.row + row) * step];
    });
  };
  quant.row_scale_stride ? apply(quant.row_scale_stride) : apply(0);
}

// Packs four vectors at a time, which may be of several rows.
template <int Rows, int Vectors>
PS_INLINE void write_int8(const Accumulators<Rows, Vectors>& block, const QuantParams& quant,
                          int64_t top, int64_t left) {
  constexpr int kPadded = Vectors == 3 ? 4 : Vectors, kRows = 4 / kPadded;
  const Int8Codec codec(quant.result);
  const float inverse = 1 / quant.result.scale;
  const int64_t stride = quant.dst_stride;
  uint8_t* const dst = static_cast<uint8_t*>(quant.dst) + top * stride + left;
  PS_UNROLL for (int row = 0; row < Rows; row += kRows) {
    const auto part = [&](int i) {
      const bool exists = row + i / kPadded < Rows && i % kPadded < Vectors;
      return exists ? nan_as_zero(block.values[row + i / kPadded][i % kPadded] * inverse) : Vec{};
    };
    const Ints bytes = codec.bytes(part(0), part(1), part(2), part(3));
    PS_UNROLL for (int i = 0; i < kRows; ++i) {
      if (row + i >= Rows) break;
      store_bytes<Vectors * kLanes>(dst + (row + i) * stride,
                                    reinterpret_cast<const uint8_t*>(&bytes) + i * kPadded * kLanes,
                                    (Vectors - 1) * kLanes + block.last_lanes);
    }
  }
}

// From sums to results, for an output that `with_staging` made.
template <int Rows, int Vectors>
PS_INLINE void finish_sums(Accumulators<Rows, Vectors>& block, const Output& out, int64_t left) {
  dequantize(block, out, left);
  block.apply(out, 0, left);
  if (out.data) return block.write(out, 0, left);
  write_int8(block, out.epilogue->quant, out.row, out.col + left);
}

// Calls body(output, first column, columns) to fill rows from `top`, and finishes them. The output
// has no data if s8 or u8 can be written straight from the registers. Where post-ops or another
// rounding prevent that, the results are staged as floats on the stack, a few columns at a time.
template <class Body>
PS_INLINE void with_staging(const Output& out, int64_t top, int rows, int64_t cols, Body body) {
  const Epilogue& epilogue = *out.epilogue;
  const QuantParams& quant = epilogue.quant;
  const Conversion& result = quant.result;
  const int64_t first_row = out.row + top, stride = quant.dst_stride;
  const int64_t size = result.type == ps_s8 || result.type == ps_u8 ? 1 : 4;
  uint8_t* const dst = static_cast<uint8_t*>(quant.dst) + (first_row * stride + out.col) * size;
  const bool is_direct =
      size == 1 ? !epilogue.post_op_count && !epilogue.adds_output && !result.rounds_down
                : result.type == ps_f32 || quant.stores_sums;
  // At most 8 KB of floats, which stay in L1.
  constexpr int64_t kCols = 256;
  static_assert(kCols % kNr == 0);
  alignas(Vec) float floats[kMr * kCols];
  for (int64_t first = 0, count; first < cols; first += count) {
    count = is_direct || cols - first < kCols ? cols - first : kCols;
    Output staged{floats, kCols, &epilogue, first_row, out.col + first};
    if (is_direct)
      staged.data = size == 1 ? nullptr : reinterpret_cast<float*>(dst), staged.stride = stride;
    const auto row_at = [&](int row) { return dst + (row * stride + first) * size; };
    for (int row = 0; !is_direct && epilogue.adds_output && row < rows; ++row) {
      convert_kernels.from_integers({result.type, 1, 0, false}, row_at(row), floats + row * kCols,
                                    count);
    }
    body(staged, first, count);
    apply_post_ops(staged, 0, rows, count);
    for (int row = 0; !is_direct && row < rows; ++row)
      convert_kernels.to_integers(result, floats + row * kCols, row_at(row), count);
  }
}

}  // namespace primserve::PS_ISA
