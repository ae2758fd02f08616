// Conversions of binary16 in integer arithmetic, for instruction sets that have none of their own.
#pragma once

namespace primserve::PS_ISA {

using Float16Lanes = uint16_t __attribute__((vector_size(sizeof(Vec) / 2)));

// What turns the exponent of a binary16 into that of a float.
constexpr int kFloat16Rebias = (127 - 15) << 23;

inline Vec load_float16(const uint16_t* source) {
  Float16Lanes narrow;
  __builtin_memcpy(&narrow, source, sizeof narrow);
  const Ints bits = __builtin_convertvector(narrow, Ints), magnitude = bits & 0x7fff;
  const Ints normal = (magnitude << 13) + kFloat16Rebias;
  const Vec size = magnitude < 0x400    ? __builtin_convertvector(magnitude, Vec) * 0x1p-24f
                   : magnitude < 0x7c00 ? Vec(normal)
                                        : Vec(normal + kFloat16Rebias);
  return bits == magnitude ? size : -size;
}

inline void store_float16(uint16_t* destination, Vec value) {
  const Ints wide = Ints(value) & 0x7fffffff;
  // Floats next to 1/2 are as far apart as the denormals of binary16, so this sum rounds to one.
  const Ints denormal = Ints(Vec(wide) + 0.5f) - Ints(Vec{} + 0.5f);
  const Ints normal = (wide - kFloat16Rebias + 0xfff + (wide >> 13 & 1)) >> 13;
  const Ints magnitude = value != value         ? Ints{} + 0x7e00
                         : Vec(wide) >= 65520.f ? Ints{} + 0x7c00
                         : Vec(wide) < 0x1p-14f ? denormal
                                                : normal;
  const Float16Lanes narrow =
      __builtin_convertvector(magnitude | (Ints(value) >> 16 & 0x8000), Float16Lanes);
  __builtin_memcpy(destination, &narrow, sizeof narrow);
}

}  // namespace primserve::PS_ISA
