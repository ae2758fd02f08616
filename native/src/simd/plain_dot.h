// The dot product of bytes, for instruction sets without one. Each product fits in 16 bits.
#pragma once

namespace primserve::PS_ISA {

constexpr bool kDotSaturates = false;
constexpr int kDotOffset = 0;

static inline Ints dot(Ints sums, Ints a, Ints b) {
  using Shorts = int16_t __attribute__((vector_size(sizeof(Vec))));
  using Halves = uint16_t __attribute__((vector_size(sizeof(Vec))));
  using Words = uint32_t __attribute__((vector_size(sizeof(Vec))));
  const Shorts even = Shorts(Halves(a) & 0xff) * (Shorts(Halves(b) << 8) >> 8);
  const Shorts odd = Shorts(Halves(a) >> 8) * (Shorts(b) >> 8);
  const auto pairs = [](Shorts x) { return (Ints(Words(x) << 16) >> 16) + (Ints(x) >> 16); };
  return Ints(Words(sums) + Words(pairs(even) + pairs(odd)));
}

}  // namespace primserve::PS_ISA
