// Ways to steer the compiler's use of registers, and the caches.
#pragma once

#include "simd/vec.h"

namespace primserve::PS_ISA {

// Whether an FMA can take one lane of a register for all, so that one load serves several
// broadcasts.
#if defined(PS_FMA_BY_LANE)
constexpr bool kHasFmaByLane = true;
#else
constexpr bool kHasFmaByLane = false;
#endif

// fma(splat(a[Lane]), b, c). From that, or from the intrinsic, GCC 12 makes a dup and a plain fmla.
template <int Lane>
PS_INLINE Vec fma_by_lane(Vec a, Vec b, Vec c) {
#if defined(PS_FMA_BY_LANE)
  asm volatile("fmla %0.4s, %1.4s, %2.s[%3]" : "+w"(c) : "w"(b), "w"(a), "i"(Lane));
  return c;
#else
  return fma(splat(a[Lane]), b, c);
#endif
}

constexpr int kLineFloats = 16;  // in a cache line

// The address need not be valid. GCC deletes a call to a function that only prefetches, so every
// such function must be PS_INLINE.
PS_INLINE void prefetch_to_l2(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// Loads a vector once, and here. On x86 GCC would fold the load into each of its uses, and on Arm
// it would start so many loads early that accumulators spill.
PS_INLINE Vec in_register(Vec value) {
#if defined(__x86_64__) && !defined(PS_EMULATE_AVX512)
  asm("" : "+v"(value));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(value));
#endif
  return value;
}

// Makes an address move on as written. In an unrolled loop, GCC would work out all its values
// beforehand, and keep them on the stack.
PS_INLINE uintptr_t advanced(uintptr_t address, int64_t bytes) {
  address += bytes;
  asm("" : "+r"(address));
  return address;
}

// Prefetches `Rows` runs of `Floats` each, which lie `stride` floats apart.
template <int Rows, int Floats>
PS_INLINE void prefetch_block(uintptr_t address, int64_t stride) {
  PS_UNROLL for (int row = 0; row < Rows; ++row) {
    PS_UNROLL for (int at = 0; at < Floats; at += kLineFloats) {
      prefetch_to_l2(address + at * sizeof(float));
    }
    address = advanced(address, stride * int64_t{sizeof(float)});
  }
}

}  // namespace primserve::PS_ISA
