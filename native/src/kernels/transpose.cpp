#include "kernels/transpose.h"

#include "kernels/entries.h"

namespace primserve::PS_ISA {
namespace {

// The kernels move any type of four bytes.
using Word [[gnu::may_alias]] = uint32_t;

// Transposes four columns of as many rows as `Wide` has lanes. `low` and `high` interleave within
// quads, so each quad is a block of 4x4.
template <class Wide, class Join, class Low, class High>
PS_INLINE void transpose_block(const float* src, int64_t src_stride, float* dst, int64_t dst_stride,
                               Join join, Low low, High high) {
  Wide in[4];
  PS_UNROLL for (int i = 0; i < 4; ++i) {
    in[i] = join([&](int quad) {
      Quad values;
      __builtin_memcpy(&values, src + (4 * quad + i) * src_stride, sizeof values);
      return values;
    });
  }
  const Wide a = low(in[0], in[2]), b = low(in[1], in[3]);
  const Wide c = high(in[0], in[2]), d = high(in[1], in[3]);
  const Wide out[4] = {low(a, b), high(a, b), low(c, d), high(c, d)};
  PS_UNROLL for (int i = 0; i < 4; ++i)
      __builtin_memcpy(dst + i * dst_stride, &out[i], sizeof(Wide));
}

// A few planes become the channels of pixels, or the reverse. With their number known, the compiler
// turns this into shuffles of whole vectors.
template <int Planes, bool kInterleaves>
void move_planes(const Word* __restrict src, Word* __restrict dst, int64_t plane_stride,
                 int64_t pixels) {
  for (int64_t pixel = 0; pixel < pixels; ++pixel) {
    PS_UNROLL for (int plane = 0; plane < Planes; ++plane) {
      const int64_t planar = plane * plane_stride + pixel, interleaved = pixel * Planes + plane;
      dst[kInterleaves ? interleaved : planar] = src[kInterleaves ? planar : interleaved];
    }
  }
}

void transpose(const float* src, int64_t src_stride, float* dst, int64_t dst_stride, int64_t rows,
               int64_t cols) {
  const Word* from = reinterpret_cast<const Word*>(src);
  Word* to = reinterpret_cast<Word*>(dst);
  if (rows == dst_stride && (rows == 2 || rows == 3))
    return (rows == 2 ? move_planes<2, true> : move_planes<3, true>)(from, to, src_stride, cols);
  if (cols == src_stride && (cols == 2 || cols == 3))
    return (cols == 2 ? move_planes<2, false> : move_planes<3, false>)(from, to, dst_stride, rows);
  const int64_t whole_rows = rows & ~3, whole_cols = cols & ~3;
  for (int64_t col = 0; col < whole_cols; col += 4) {
    int64_t row = 0;
    const auto move = [&]<class Wide>(Wide, auto... shuffles) {
      for (constexpr int kRows = sizeof(Wide) / sizeof(float); row + kRows <= rows; row += kRows) {
        transpose_block<Wide>(src + row * src_stride + col, src_stride,
                              dst + col * dst_stride + row, dst_stride, shuffles...);
      }
    };
    move(
        Ints{}, [](auto quad) { return join_quads(quad); },
        [](Ints a, Ints b) { return zip_low(a, b); },
        [](Ints a, Ints b) { return zip_high(a, b); });
    move(
        Quad{}, [](auto quad) { return quad(0); },
        [](Quad a, Quad b) { return Quad{a[0], b[0], a[1], b[1]}; },
        [](Quad a, Quad b) { return Quad{a[2], b[2], a[3], b[3]}; });
  }
  for (int64_t row = whole_cols == cols ? whole_rows : 0; row < rows; ++row) {
    for (int64_t col = row < whole_rows ? whole_cols : 0; col < cols; ++col)
      to[col * dst_stride + row] = from[row * src_stride + col];
  }
}

void copy_rows(const float* src, int64_t src_stride, float* dst, int64_t dst_stride, int64_t rows,
               int64_t cols) {
  for (int64_t row = 0; row < rows; ++row, src += src_stride, dst += dst_stride)
    for_each_vector(cols,
                    [=](int64_t i, int lanes) { store(dst + i, load(src + i, lanes), lanes); });
}

}  // namespace

constexpr CopyKernels copy_kernels = {
    .copy_rows = copy_rows,
    .transpose = transpose,
};

}  // namespace primserve::PS_ISA
