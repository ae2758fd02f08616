// The floating-point mode in which kernels run.
#pragma once

#include "simd/control.h"

namespace primserve {

// Denormals slow some CPUs thirtyfold, so they count as zero while one of these lives.
class FlushDenormals {
 public:
  FlushDenormals() : saved_mode_(float_mode()) { set_float_mode(kKernelFloatMode); }
  ~FlushDenormals() { set_float_mode(saved_mode_); }
  FlushDenormals(const FlushDenormals&) = delete;

 private:
  uint64_t saved_mode_;
};

}  // namespace primserve
