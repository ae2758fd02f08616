// Loads, stores and conversions of quantised values.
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

// Writes the first `count` bytes of a vector, which may be a narrow one.
template <class Bytes>
PS_INLINE void store_bytes(uint8_t* destination, Bytes bytes, int count) {
  constexpr int kSize = sizeof bytes;
  if (__builtin_expect(count >= kSize, 1))
    return void(__builtin_memcpy(destination, &bytes, kSize));
  if (count == kSize / 2) return void(__builtin_memcpy(destination, &bytes, kSize / 2));
  Vec some = {};
  __builtin_memcpy(&some, &bytes, kSize);
  if (kLanes > 4 && count % 4 == 0)
    return store_partial(reinterpret_cast<float*>(destination), some, count / 4);
  // Only this copy has its address taken, so that the others can stay in registers.
  const Vec in_memory = some;
  __builtin_memcpy(destination, &in_memory, count);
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

}  // namespace primserve::PS_ISA
