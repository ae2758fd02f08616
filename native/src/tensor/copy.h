// Copies between layouts and types: reorder, concat and the packing of weights.
#pragma once

#include "kernels/kernels.h"
#include "tensor/regions.h"

namespace primserve {

inline void* first_element(const Desc& desc, void* handle) {
  if (!present(desc)) return handle;
  return static_cast<std::byte*>(handle) + blocking(desc).offset_padding * size_of(desc.data_type);
}

// The parts of the last blocks that lie beyond a tensor.
class Padding {
 public:
  explicit Padding(const Desc& desc);
  void clear(void* data) const;

 private:
  int64_t size_;
  std::vector<std::pair<Region, int64_t>> runs_;  // with the length of each run, in bytes
};

// Writes the compensation that follows the weights of an _s8s8 format or of byte_panels.
void compensate(const Desc& desc, void* data);

// Converts `count` elements. Steps count elements too.
using RowConverter = void (*)(const void* src, int64_t src_step, void* dst, int64_t dst_step,
                              int64_t count);
RowConverter row_converter(ps_data_type_t from, ps_data_type_t to);

class Copy {
 public:
  static bool supports(const Desc& src, const Desc& dst) { return blocks_agree({dst, src}); }

  Copy(const Kernels& kernels, const Desc& src, const Desc& dst);
  void run(int threads, const void* src, void* dst) const;

 private:
  // A region of elements. Operand 0 is dst, and operand 1 is src.
  struct Part {
    Offsets origin;
    LoopNest outer;
    LoopNest::Loop inner;  // dst's innermost loop
    LoopNest::Loop
        across;  // src's, to be transposed with it; the next one, if rows are short; or of size 1
  };

  const Kernels* kernels_;
  Padding padding_;
  RowConverter convert_;
  int64_t src_size_, dst_size_;
  bool moves_words_;  // which the kernels can transpose
  std::vector<Part> parts_;
};

}  // namespace primserve
