// Loads and packing of narrower integers, for instruction sets on which the compiler's are good.
#pragma once

namespace primserve::PS_ISA {

using NarrowBytes = uint8_t __attribute__((vector_size(sizeof(Vec) / 4)));
using NarrowHalves = uint16_t __attribute__((vector_size(sizeof(Vec) / 2)));

inline Ints load_bytes(const uint8_t* source) {
  NarrowBytes bytes;
  __builtin_memcpy(&bytes, source, sizeof bytes);
  return __builtin_convertvector(__builtin_convertvector(bytes, NarrowHalves), Ints);
}

inline Ints load_halves(const uint16_t* source) {
  NarrowHalves halves;
  __builtin_memcpy(&halves, source, sizeof halves);
  return __builtin_convertvector(halves, Ints);
}

inline Ints to_bytes(Vec a, Vec b, Vec c, Vec d, int zero) {
  // Adding this rounds to nearest even, and leaves the integer in the lowest bits.
  const Vec magic = 0x1.8p23f + Vec{}, low = float(-zero) + Vec{};
  const auto narrow = [=](Vec x) {
    return __builtin_convertvector(Ints(min(low + 255.f, max(low, x)) + magic) + zero, NarrowBytes);
  };
  const NarrowBytes parts[] = {narrow(a), narrow(b), narrow(c), narrow(d)};
  Ints bytes;
  __builtin_memcpy(&bytes, parts, sizeof bytes);
  return bytes;
}

}  // namespace primserve::PS_ISA
