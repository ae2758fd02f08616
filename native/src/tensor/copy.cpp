#include "tensor/copy.h"

#include <bit>
#include <cstring>

#include "kernels/transpose.h"
#include "tensor/int8_panels.h"
#include "tensor/layout.h"

namespace primserve {
namespace {

// Pieces this long are worth a call, yet leave tasks for every thread.
constexpr int64_t kLongestRun = 4096;

// A call for fewer elements than this costs more than their copy.
constexpr int64_t kShortestRun = 8;

// Up to this length, rows of words are copied many to a call.
constexpr int64_t kShortRow = 256;

// Squares of 32 floats use whole cache lines on both sides, and fit L1 whatever the strides.
constexpr int64_t kTransposedSide = 32;

// As convert, but without its call to nearbyint, which the x86 baseline cannot vectorise.
template <class To, class From>
To convert_inline(From value) {
  if constexpr (std::is_same_v<From, float> && std::is_integral_v<To> && sizeof(To) <= 2) {
    // Adding this leaves the rounded value in the low bits of the mantissa.
    constexpr float kRounder = 0x1.8p23f;
    constexpr int32_t kZero = std::bit_cast<int32_t>(kRounder);
    constexpr int32_t lowest = std::numeric_limits<To>::min(),
                      highest = std::numeric_limits<To>::max();
    const int32_t bits = std::bit_cast<int32_t>(value + kRounder);
    const int32_t number = -int32_t((bits & INT32_MAX) <= std::bit_cast<int32_t>(float{INFINITY}));
    return To(std::min(std::max(bits, kZero + lowest), kZero + highest) & number);
  } else {
    return convert<To>(value);
  }
}

template <class From, class To>
void convert_row(const void* src, int64_t src_step, void* dst, int64_t dst_step, int64_t count) {
  const From* from = static_cast<const From*>(src);
  To* to = static_cast<To*>(dst);
  if constexpr (std::is_same_v<From, To>) {
    if (src_step == 1 && dst_step == 1) return void(std::memmove(to, from, count * sizeof(To)));
    if (src_step == 0 && dst_step == 1) return void(std::fill_n(to, count, *from));
  }
  for (int64_t i = 0; i < count; ++i) to[i * dst_step] = convert_inline<To>(from[i * src_step]);
}

}  // namespace

RowConverter row_converter(ps_data_type_t from, ps_data_type_t to) {
  return with_type(from, [&]<class From>(From) {
    return with_type(to, []<class To>(To) -> RowConverter { return convert_row<From, To>; });
  });
}

Padding::Padding(const Desc& desc) : size_(size_of(desc.data_type)) {
  for (Region& region : padding_regions(desc)) {
    const bool has_runs =
        !region.nest.loops().empty() && region.nest.loops().back().strides[0] == 1;
    const int64_t length = has_runs ? region.nest.take_innermost().size : 1;
    runs_.emplace_back(std::move(region), length * size_);
  }
}

void Padding::clear(void* data) const {
  for (const auto& run : runs_) {
    const Region& region = run.first;
    region.nest.walk({0, region.nest.size()}, [&](const Offsets& at) {
      std::memset(static_cast<std::byte*>(data) + (region.origin[0] + at[0]) * size_, 0,
                  run.second);
    });
  }
}

void compensate(const Desc& desc, void* data) {
  if (desc.format == ps_byte_panels && element_count(desc))
    return Int8Panels(desc).write_compensation(data);
  const int axes = compensated_axes(desc);
  if (!axes || element_count(desc) == 0) return;
  const int* padded = blocking(desc).padding_dims;
  const int64_t channels = padded[axes - 1], count = axes == 2 ? padded[0] * channels : channels;
  int8_t* const weights = static_cast<int8_t*>(data);
  int8_t* const sums =
      weights + byte_size(desc) - blocking(desc).offset_padding - count * size_of(ps_s32);
  for (int64_t channel = 0; channel < count; ++channel) {
    int64_t first = offset_along(desc, axes - 1, channel % channels), sum = 0;
    if (axes == 2) first += offset_along(desc, 0, channel / channels);
    for (int64_t tap = 0, taps = element_count(desc, axes); tap < taps; ++tap) {
      int64_t offset = first;
      for (int64_t axis = axes, left = tap; axis < desc.ndims; left /= desc.dims[axis++]) {
        offset += offset_along(desc, int(axis), left % desc.dims[axis]);
      }
      sum += weights[offset];
    }
    const int32_t value = convert<int32_t>(-128 * sum);
    std::memcpy(sums + channel * sizeof value, &value, sizeof value);
  }
}

Copy::Copy(const Kernels& kernels, const Desc& src, const Desc& dst)
    : kernels_(&kernels),
      padding_(dst),
      convert_(row_converter(src.data_type, dst.data_type)),
      src_size_(size_of(src.data_type)),
      dst_size_(size_of(dst.data_type)),
      moves_words_(src.data_type == dst.data_type && dst_size_ == sizeof(float)) {
  for (auto& [origin, outer] : regions_over({dst, src})) {
    const LoopNest::Loop inner = outer.take_innermost();
    LoopNest::Loop across;
    if ((moves_words_ || inner.size < kShortestRun) && inner.strides[0] == 1 &&
        inner.strides[1] > 1) {
      const auto found =
          std::ranges::find(outer.loops(), 1, [](auto& loop) { return loop.strides[1]; });
      if (found != outer.loops().end()) across = outer.take(found - outer.loops().begin());
    }
    const bool has_short_rows = moves_words_ && inner.strides[0] == 1 && inner.strides[1] == 1 &&
                                0 < inner.size && inner.size <= kShortRow;
    if (has_short_rows) across = outer.take_innermost();
    parts_.push_back({origin, std::move(outer), inner, across});
  }
}

void Copy::run(int threads, const void* src, void* dst) const {
  for (const Part& part : parts_) {
    const std::byte* from = static_cast<const std::byte*>(src) + part.origin[1] * src_size_;
    std::byte* to = static_cast<std::byte*>(dst) + part.origin[0] * dst_size_;
    const int64_t dst_step = part.inner.strides[0], src_step = part.inner.strides[1];
    if (part.across.size == 1) {
      part.outer.for_each_chunk(
          threads, part.inner, kLongestRun, 1, [&](const Offsets& at, int64_t count) {
            convert_(from + at[1] * src_size_, src_step, to + at[0] * dst_size_, dst_step, count);
          });
      continue;
    }
    const float* words_from = reinterpret_cast<const float*>(from);
    float* words_to = reinterpret_cast<float*>(to);
    const int64_t rows = part.inner.size, cols = part.across.size,
                  col_step = part.across.strides[0];
    if (src_step == 1) {
      part.outer.for_each_chunk(
          threads, part.across, kLongestRun / rows, rows, [&](const Offsets& at, int64_t count) {
            kernels_->copy->copy_rows(words_from + at[1], part.across.strides[1], words_to + at[0],
                                      col_step, count, rows);
          });
      continue;
    }
    // A thin transposition, such as an image's three channels, makes up for it in length.
    const auto side = [](int64_t other) {
      return kTransposedSide * std::max<int64_t>(1, kTransposedSide / other);
    };
    const auto transpose = [&](const Offsets& at, int64_t row, int64_t height, int64_t width) {
      kernels_->copy->transpose(words_from + at[1] + row * src_step, src_step,
                                words_to + at[0] + row, col_step, height, width);
    };
    if (moves_words_ && cols < std::min(rows, kTransposedSide)) {
      part.outer.for_each_chunk(
          threads, part.inner, side(cols), cols,
          [&](const Offsets& at, int64_t count) { transpose(at, 0, count, cols); });
      continue;
    }
    part.outer.for_each_chunk(
        threads, part.across, side(rows), rows, [&](const Offsets& at, int64_t count) {
          for (int64_t row = 0; !moves_words_ && row < rows; ++row) {
            convert_(from + (at[1] + row * src_step) * src_size_, 1, to + (at[0] + row) * dst_size_,
                     col_step, count);
          }
          for (int64_t row = 0; moves_words_ && row < rows; row += kTransposedSide)
            transpose(at, row, std::min(kTransposedSide, rows - row), count);
        });
  }
  padding_.clear(dst);
}

}  // namespace primserve
