// The int8 tile reads unsigned bytes, four at a time, and knows no padding. A source that it cannot
// read in place is first copied to the scratchpad.
#pragma once

#include <optional>

#include "drivers/window.h"

namespace primserve {

class ByteSource {
 public:
  // For sums over `channels` adjacent bytes at a time. A copy has the strides of `src`.
  ByteSource(Request& request, const Desc& src, int64_t channels);

  // Changes `window` into that over what `read` returns, which has no padding.
  // Empty if the padding is out of all proportion.
  static std::optional<ByteSource> under(Window& window, Request& request, const Desc& src,
                                         int64_t channels);

  const uint8_t* read(const Args& args, const Integers& integers) const;

  // For output pixels of one line, the taps that are not on lines of padding. Empty if unknown.
  std::optional<Range> taps_inside(Range pixels) const;

 private:
  ByteSource() = default;
  void reserve(Request& request, int64_t size);
  void copy_line(const uint8_t* src, int64_t line, const Integers& integers, uint8_t* to) const;

  int threads_ = 1;
  int64_t size_ = 0;  // of the copy, if there is one
  int64_t scratch_ = 0;
  // For a copy that has the padding written out, and the extents of its images.
  std::optional<Window> padded_ = {};
  int64_t extents_[3] = {};
  int64_t pixel_size_ = 0;
};

}  // namespace primserve
