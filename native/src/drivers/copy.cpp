#include "drivers/copy.h"

#include <cstring>

namespace primserve {
namespace {

// Pieces this long are worth a call, yet leave tasks for every thread.
constexpr int64_t kLongestRun = 4096;

// Squares of 32 floats use whole cache lines on both sides, and fit L1 whatever the strides.
constexpr int64_t kTransposedSide = 32;

template <class From, class To>
void convert_row(const void* src, int64_t src_step, void* dst, int64_t dst_step, int64_t count) {
  const From* from = static_cast<const From*>(src);
  To* to = static_cast<To*>(dst);
  if constexpr (std::is_same_v<From, To>) {
    if (src_step == 1 && dst_step == 1) return void(std::memmove(to, from, count * sizeof(To)));
    if (src_step == 0 && dst_step == 1) return void(std::fill_n(to, count, *from));
  }
  for (int64_t i = 0; i < count; ++i) to[i * dst_step] = convert<To>(from[i * src_step]);
}

}  // namespace

RowConverter row_converter(ps_data_type_t from, ps_data_type_t to) {
  return with_type(from, [&]<class From>(From) {
    return with_type(to, []<class To>(To) -> RowConverter { return convert_row<From, To>; });
  });
}

void clear_padding(const Desc& desc, void* data) {
  const Block block = block_of(desc);
  if (block.axis < 0 || element_count(desc) == 0) return;
  const int64_t extent = desc.dims[block.axis], used = extent % block.size;
  if (used == 0) return;
  Desc others = desc;
  others.dims[block.axis] = 1;
  const Nest nest = Nest::over({others});
  const int64_t size = size_of(desc.data_type);
  const int64_t first = extent / block.size * stride(desc, block.axis) + used;
  nest.walk({0, nest.size()}, [&](const Offsets& at) {
    std::memset(static_cast<std::byte*>(data) + (first + at[0]) * size, 0,
                (block.size - used) * size);
  });
}

bool Copy::supports(const Desc& src, const Desc& dst) {
  const Block a = block_of(src), b = block_of(dst);
  return a.axis < 0 || b.axis < 0 || (a.axis == b.axis && a.size == b.size);
}

Copy::Copy(const Kernels& kernels, const Desc& src, const Desc& dst)
    : kernels_(&kernels),
      dst_(dst),
      convert_(row_converter(src.data_type, dst.data_type)),
      src_size_(size_of(src.data_type)),
      dst_size_(size_of(dst.data_type)),
      can_transpose_(src.data_type == dst.data_type && dst_size_ == sizeof(float)) {
  std::vector<Nest::Loop> loops;
  for (int axis = 0; axis < dst.ndims; ++axis) {
    loops.push_back({dst.dims[axis], {stride(dst, axis), stride(src, axis)}});
  }
  const Block block = is_plain(dst) ? block_of(src) : block_of(dst);
  if (block.axis < 0) {
    add_part({}, loops);
    return;
  }
  // The blocked axis becomes two loops: whole blocks first, then what is left of the last.
  const int64_t extent = dst.dims[block.axis];
  Nest::Loop between = loops[block.axis], within = between;
  for (int side = 0; side < 2; ++side) {
    if (is_plain(side ? src : dst)) {
      between.strides[side] *= block.size;
    } else {
      within.strides[side] = 1;
    }
  }
  between.extent = extent / block.size;
  Offsets last_block = {};
  Nest::advance(last_block, between, between.extent);
  loops[block.axis] = {extent % block.size, within.strides};
  add_part(last_block, loops);
  loops[block.axis].extent = block.size;
  loops.push_back(between);
  add_part({}, loops);
}

void Copy::add_part(const Offsets& origin, std::vector<Nest::Loop> loops) {
  Nest outer(std::move(loops));
  if (outer.size() == 0) return;
  const Nest::Loop inner = outer.take_innermost();
  Nest::Loop across;
  if (can_transpose_ && inner.strides[0] == 1 && inner.strides[1] > 1) {
    const auto found =
        std::ranges::find(outer.loops(), 1, [](auto& loop) { return loop.strides[1]; });
    if (found != outer.loops().end()) across = outer.take(found - outer.loops().begin());
  }
  parts_.push_back({origin, std::move(outer), inner, across});
}

void Copy::run(int threads, const void* src, void* dst) const {
  for (const Part& part : parts_) {
    const std::byte* from = static_cast<const std::byte*>(src) + part.origin[1] * src_size_;
    std::byte* to = static_cast<std::byte*>(dst) + part.origin[0] * dst_size_;
    const int64_t dst_step = part.inner.strides[0], src_step = part.inner.strides[1];
    if (part.across.extent == 1) {
      part.outer.for_each_piece(
          threads, part.inner, kLongestRun, 1, [&](const Offsets& at, int64_t count) {
            convert_(from + at[1] * src_size_, src_step, to + at[0] * dst_size_, dst_step, count);
          });
      continue;
    }
    const int64_t rows = part.inner.extent;
    // A thin transposition, such as an image's three channels, makes up for it in length.
    const int64_t longest = kTransposedSide * std::max<int64_t>(1, kTransposedSide / rows);
    part.outer.for_each_piece(
        threads, part.across, longest, rows, [&](const Offsets& at, int64_t cols) {
          for (int64_t row = 0; row < rows; row += kTransposedSide) {
            kernels_->transpose(reinterpret_cast<const float*>(from) + at[1] + row * src_step,
                                src_step, reinterpret_cast<float*>(to) + at[0] + row,
                                part.across.strides[0], std::min(kTransposedSide, rows - row),
                                cols);
          }
        });
  }
  clear_padding(dst_, dst);
}

}  // namespace primserve
