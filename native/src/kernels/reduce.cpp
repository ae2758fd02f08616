// Kernels that work along lines: reductions and softmax.
#include "kernels/entries.h"
#include "kernels/math.h"

namespace primserve::PS_ISA {
namespace {

// A line is a sequence of vectors: the pieces of one row, or one lane each of adjacent columns.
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

// Calls body(line, first column).
template <class Body>
PS_INLINE void for_each_line(Lines lines, Body body) {
  if (lines.stride == 1) return body(Row{lines.count}, 0);
  for (int64_t col = 0; col < lines.cols; col += kLanes) {
    const int64_t left = lines.cols - col;
    body(Columns{lines.count, lines.stride, int(left < kLanes ? left : kLanes)}, col);
  }
}

// Combines term(offset, lanes) over a line.
template <class Line, class Combine, class Term>
PS_INLINE Vec fold_line(Line line, float identity, Combine combine, Term term) {
  // Summing in chunks keeps the rounding error of a long line near that of a short one.
  constexpr int64_t kChunk = 512;
  const auto at = [&](int64_t i) { return term(line.offset(i), line.lanes()); };
  Vec total = splat(identity);
  for (int64_t i = 0; i < line.whole();) {
    const int64_t end = i + kChunk < line.whole() ? i + kChunk : line.whole();
    Vec even = splat(identity), odd = even;
    for (; i + 2 <= end; i += 2) {
      even = combine(even, at(i));
      odd = combine(odd, at(i + 1));
    }
    if (i < end) even = combine(even, at(i++));
    total = combine(total, combine(even, odd));
  }
  if (const int tail = line.tail()) {
    total = combine(total, keep_first(tail, term(line.offset(line.whole()), tail), identity));
  }
  return line.total(total, combine);
}

template <class Line, class Term>
PS_INLINE void map_line(Line line, float* dst, Term term) {
  for (int64_t i = 0; i < line.whole(); ++i) {
    store(dst + line.offset(i), term(line.offset(i), line.lanes()), line.lanes());
  }
  const int64_t last = line.offset(line.whole());
  if (const int tail = line.tail()) store(dst + last, term(last, tail), tail);
}

constexpr auto kAdd = [](Vec a, Vec b) { return a + b; };

template <class Line>
Vec reduce_line(Fold fold, Line line, const float* src, const float* dst) {
  const auto value = [=](int64_t at, int lanes) { return load(src + at, lanes); };
  switch (fold) {
    case Fold::kMax:
      return fold_line(line, -kInfinity, [](Vec a, Vec b) { return maximum(a, b); }, value);
    case Fold::kMin:
      return fold_line(line, kInfinity, [](Vec a, Vec b) { return minimum(a, b); }, value);
    case Fold::kSum: return fold_line(line, 0, kAdd, value);
    case Fold::kProduct: return fold_line(line, 1, [](Vec a, Vec b) { return a * b; }, value);
    case Fold::kSquaredDeviation: break;
  }
  const Vec centre = line.read_result(dst);
  return fold_line(line, 0, kAdd, [=](int64_t at, int lanes) {
    const Vec deviation = value(at, lanes) - centre;
    return deviation * deviation;
  });
}

template <class Line>
void softmax_line(ps_alg_kind_t alg, Line line, const float* src, float* dst) {
  const auto value = [=](int64_t at, int lanes) { return load(src + at, lanes); };
  // This maximum may drop a NaN, which reaches the sum all the same.
  const Vec peak = fold_line(line, -kInfinity, [](Vec a, Vec b) { return max(b, a); }, value);
  const bool is_log = alg == ps_softmax_log;
  const Vec sum = fold_line(line, 0, kAdd, [=](int64_t at, int lanes) {
    const Vec shifted = value(at, lanes) - peak, power = bounded_exp(shifted);
    store(dst + at, is_log ? shifted : power, lanes);
    return power;
  });
  if (is_log) {
    const Vec log_sum = log(sum);
    return map_line(line, dst,
                    [=](int64_t at, int lanes) { return load(dst + at, lanes) - log_sum; });
  }
  const Vec factor = 1.f / sum;
  const Bits kept = alg == ps_softmax_nan_as_zero ? Bits(sum == sum) : ~Bits{};
  map_line(line, dst,
           [=](int64_t at, int lanes) { return Vec(Bits(load(dst + at, lanes) * factor) & kept); });
}

}  // namespace

void reduce(Fold fold, const float* src, float* dst, Lines lines) {
  for_each_line(lines, [=](auto line, int64_t col) {
    store(dst + col, reduce_line(fold, line, src + col, dst + col), line.results());
  });
}

void softmax(ps_alg_kind_t alg, const float* src, float* dst, Lines lines) {
  for_each_line(lines,
                [=](auto line, int64_t col) { softmax_line(alg, line, src + col, dst + col); });
}

void softmax_backward(ps_alg_kind_t alg, const float* dst, const float* diff_dst, float* diff_src,
                      Lines lines) {
  const bool is_log = alg == ps_softmax_log;
  for_each_line(lines, [=](auto line, int64_t col) {
    const auto y = [=](int64_t at, int lanes) { return load(dst + col + at, lanes); };
    const auto dy = [=](int64_t at, int lanes) { return load(diff_dst + col + at, lanes); };
    const Vec sum = fold_line(line, 0, kAdd, [=](int64_t at, int lanes) {
      return is_log ? dy(at, lanes) : dy(at, lanes) * y(at, lanes);
    });
    map_line(line, diff_src + col, [=](int64_t at, int lanes) {
      return is_log ? dy(at, lanes) - exp(y(at, lanes)) * sum
                    : y(at, lanes) * (dy(at, lanes) - sum);
    });
  });
}

}  // namespace primserve::PS_ISA
