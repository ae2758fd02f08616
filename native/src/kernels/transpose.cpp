// Transposition is bound by loads and stores, so blocks of 4x4 serve every instruction set.
#include "kernels/transpose.h"

#include "kernels/entries.h"

namespace primserve::PS_ISA {
namespace {

using Quad = float __attribute__((vector_size(16)));

PS_INLINE Quad zip_low(Quad a, Quad b) { return Quad{a[0], b[0], a[1], b[1]}; }
PS_INLINE Quad zip_high(Quad a, Quad b) { return Quad{a[2], b[2], a[3], b[3]}; }

PS_INLINE void transpose_block(const float* src, int64_t src_stride, float* dst,
                               int64_t dst_stride) {
  Quad q[4];
  PS_UNROLL for (int i = 0; i < 4; ++i) __builtin_memcpy(&q[i], src + i * src_stride, sizeof(Quad));
  const Quad a = zip_low(q[0], q[2]), b = zip_low(q[1], q[3]);
  const Quad c = zip_high(q[0], q[2]), d = zip_high(q[1], q[3]);
  const Quad out[4] = {zip_low(a, b), zip_high(a, b), zip_low(c, d), zip_high(c, d)};
  PS_UNROLL for (int i = 0; i < 4; ++i)
      __builtin_memcpy(dst + i * dst_stride, &out[i], sizeof(Quad));
}

}  // namespace

void transpose(const float* src, int64_t src_stride, float* dst, int64_t dst_stride, int64_t rows,
               int64_t cols) {
  const int64_t whole_rows = rows & ~3, whole_cols = cols & ~3;
  for (int64_t col = 0; col < whole_cols; col += 4) {
    for (int64_t row = 0; row < whole_rows; row += 4) {
      transpose_block(src + row * src_stride + col, src_stride, dst + col * dst_stride + row,
                      dst_stride);
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = row < whole_rows ? whole_cols : 0; col < cols; ++col) {
      __builtin_memcpy(dst + col * dst_stride + row, src + row * src_stride + col, sizeof(float));
    }
  }
}

constexpr CopyKernels copy_kernels = {
    .transpose = transpose,
};

}  // namespace primserve::PS_ISA
