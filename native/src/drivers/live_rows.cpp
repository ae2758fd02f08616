#include "drivers/live_rows.h"

namespace primserve {

std::optional<std::span<const Range>> LiveRows::strips(const Args& args, int tile_rows) const {
  if (!flag_stride_) return {};
  const uint8_t* flags = args.get<uint8_t>(PS_ARG_LIVE_ROWS);
  const int64_t step = *flag_stride_;
  Range* const storage = args.scratch<Range>(scratch_);
  Range* next = storage;
  for (int64_t begin = 0; begin < rows_; ++begin) {
    if (!flags[begin * step]) continue;
    // A gap shorter than a strip is cheaper to compute than to go around.
    int64_t last = begin;
    for (int64_t row = begin; row < rows_ && row - last <= tile_rows; ++row) {
      if (flags[row * step]) last = row;
    }
    const int64_t length = last + 1 - begin, count = ceil_div(length, tile_rows);
    for (int64_t i = 0; i < count; ++i) {
      const Range part = split(length, count, i);
      *next++ = {begin + part.begin, begin + part.end};
    }
    begin = last;
  }
  return std::span(storage, next);
}

}  // namespace primserve
