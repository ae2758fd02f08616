// Integer ranges, and even ways to cut them.
#pragma once

#include <algorithm>
#include <cstdint>

namespace primserve {

struct Range {
  int64_t begin = 0;
  int64_t end = 0;
  int64_t size() const { return end - begin; }
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Part `index` of [0, total) cut into `parts` whose sizes differ by at most one.
inline Range split(int64_t total, int64_t parts, int64_t index) {
  const int64_t size = total / parts, larger = total % parts;
  const int64_t begin = index * size + std::min(index, larger);
  return {begin, begin + size + (index < larger)};
}

// Part `index` of [0, total) cut into pieces of `size`, the last of which may be short.
inline Range piece(int64_t total, int64_t size, int64_t index) {
  return {index * size, std::min(total, (index + 1) * size)};
}

}  // namespace primserve
