// The way from the 32-bit sums of any int8 kernel to its results.
//
// The sums pass through L1. That costs little more than finishing them in registers, and so no
// kernel needs a copy of this for each shape of its tile.
#pragma once

#include "kernels/gemm_int8.h"
#include "simd/vec.h"

namespace primserve::PS_ISA {

// For kNr columns, the sums of (source - offset) * weight, with the source read as u8. They may
// have wrapped. Columns beyond the output's must be readable, and may hold anything.
struct PanelSums {
  const void* data;  // [rows][kNr]
  // Each column's sum of weights, as s32. NULL says that `data` holds floats which need neither a
  // zero point nor an s32 bias any more.
  const void* weight_sums;
  int offset;
};

class Int8Epilogue {
 public:
  Int8Epilogue(const Output& out, int rows, int64_t cols);

  // Takes the panels in order. `left` is the first column of this one.
  void finish(const PanelSums& sums, int64_t left);

 private:
  void requantize(const PanelSums& sums, int64_t left) const;
  void dequantize(const PanelSums& sums, const Output& to, int64_t left, int64_t cols) const;

  Output out_;
  int rows_;
  int64_t cols_;
  // From sums to s8 or u8 in one step; to a dst of 32 bits; or through `staged_`.
  enum { kRequantize, kInPlace, kStaged } path_;
  // For kRequantize: the reciprocal of dst's scale, and the clamp in its steps.
  float inverse_, low_, high_;
  bool clamps_;
  // For kStaged: a few panels as floats, on which the post-ops run.
  int64_t staged_cols_;
  alignas(Vec) float staged_[kMaxInt8Rows * kNr];
};

}  // namespace primserve::PS_ISA
