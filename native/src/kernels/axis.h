// Folds and maps along an axis.
#pragma once

#include "kernels/reduce.h"
#include "simd/vec.h"

namespace primserve::PS_ISA {

// An axis is read as a sequence of vectors: pieces of one row, or adjacent columns in the lanes.
struct Row {
  PS_INLINE int64_t whole() const { return count / kLanes; }
  PS_INLINE int64_t offset(int64_t i) const { return i * kLanes; }
  PS_INLINE int lanes() const { return kLanes; }
  PS_INLINE int tail() const { return int(count % kLanes); }
  PS_INLINE Vec read_result(const float* source) const { return splat(*source); }
  PS_INLINE int results() const { return 1; }
  template <class Combine>
  PS_INLINE Vec total(Vec x, Combine combine) const {
    return across_lanes(x, combine);
  }
  int64_t count;
};

struct Columns {
  PS_INLINE int64_t whole() const { return count; }
  PS_INLINE int64_t offset(int64_t i) const { return i * stride; }
  PS_INLINE int lanes() const { return width; }
  PS_INLINE int tail() const { return 0; }
  PS_INLINE Vec read_result(const float* source) const { return load(source, width); }
  PS_INLINE int results() const { return width; }
  template <class Combine>
  PS_INLINE Vec total(Vec x, Combine) const {
    return x;
  }
  int64_t count;
  int64_t stride;
  int width;
};

// Calls body(axis, first column).
template <class Body>
PS_INLINE void for_each_axis(Axes axes, Body body) {
  if (axes.stride == 1) return body(Row{axes.count}, 0);
  for (int64_t col = 0; col < axes.cols; col += kLanes) {
    const int64_t left = axes.cols - col;
    body(Columns{axes.count, axes.stride, int(left < kLanes ? left : kLanes)}, col);
  }
}

// Combines term(offset, lanes) over an axis.
template <class Axis, class Combine, class Term>
PS_INLINE Vec fold_axis(Axis axis, float identity, Combine combine, Term term) {
  // Summing in chunks keeps the rounding error of a long axis near that of a short one.
  constexpr int64_t kChunk = 512;
  const auto at = [&](int64_t i) { return term(axis.offset(i), axis.lanes()); };
  Vec total = splat(identity);
  for (int64_t i = 0; i < axis.whole();) {
    const int64_t end = i + kChunk < axis.whole() ? i + kChunk : axis.whole();
    Vec even = splat(identity), odd = even;
    for (; i + 2 <= end; i += 2) {
      even = combine(even, at(i));
      odd = combine(odd, at(i + 1));
    }
    if (i < end) even = combine(even, at(i++));
    total = combine(total, combine(even, odd));
  }
  if (const int tail = axis.tail()) {
    total = combine(total, keep_first(tail, term(axis.offset(axis.whole()), tail), identity));
  }
  return axis.total(total, combine);
}

template <class Axis, class Term>
PS_INLINE void map_axis(Axis axis, float* dst, Term term) {
  for (int64_t i = 0; i < axis.whole(); ++i) {
    store(dst + axis.offset(i), term(axis.offset(i), axis.lanes()), axis.lanes());
  }
  const int64_t last = axis.offset(axis.whole());
  if (const int tail = axis.tail()) store(dst + last, term(last, tail), tail);
}

constexpr auto kAdd = [](Vec a, Vec b) { return a + b; };

}  // namespace primserve::PS_ISA
