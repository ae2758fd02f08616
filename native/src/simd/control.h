// The CPU's control registers and hints. Baseline code only: kernels do not include this.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace primserve {

// The kernels' floating-point mode: round to nearest, no traps, denormals as zero.
#if defined(__x86_64__)

constexpr uint64_t kKernelFloatMode = _MM_MASK_MASK | _MM_FLUSH_ZERO_ON | 0x40;
inline uint64_t float_mode() { return _mm_getcsr(); }
inline void set_float_mode(uint64_t mode) { _mm_setcsr(unsigned(mode)); }
inline void spin_pause() { _mm_pause(); }

#elif defined(__aarch64__)

constexpr uint64_t kKernelFloatMode = 1 << 24;
inline uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
inline void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
inline void spin_pause() { asm volatile("yield"); }

#else

constexpr uint64_t kKernelFloatMode = 0;
inline uint64_t float_mode() { return 0; }
inline void set_float_mode(uint64_t) {}
inline void spin_pause() {}

#endif

}  // namespace primserve
