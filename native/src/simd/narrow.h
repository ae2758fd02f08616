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

// The values lie in [0, 255].
inline Ints pack_bytes(Ints a, Ints b, Ints c, Ints d) {
  const auto narrow = [](Ints x) { return __builtin_convertvector(x, NarrowBytes); };
  const NarrowBytes parts[] = {narrow(a), narrow(b), narrow(c), narrow(d)};
  __builtin_memcpy(&a, parts, sizeof a);
  return a;
}

}  // namespace primserve::PS_ISA
