// Copies between layouts and types: reorder, concat and the packing of weights.
#pragma once

#include "drivers/nest.h"
#include "kernels/kernels.h"

namespace primserve {

inline void* first_element(const Desc& desc, void* handle) {
  if (!present(desc)) return handle;
  return static_cast<std::byte*>(handle) + blocking(desc).offset_padding * size_of(desc.data_type);
}

// Zeroes the part of the last block that lies beyond the tensor.
void clear_padding(const Desc& desc, void* data);

// Converts `count` elements. Steps count elements too.
using RowConverter = void (*)(const void* src, int64_t src_step, void* dst, int64_t dst_step,
                              int64_t count);
RowConverter row_converter(ps_data_type_t from, ps_data_type_t to);

class Copy {
 public:
  // If both are blocked, they must be blocked alike.
  static bool supports(const Desc& src, const Desc& dst);

  Copy(const Kernels& kernels, const Desc& src, const Desc& dst);
  void run(int threads, const void* src, void* dst) const;

 private:
  // A box of elements. Operand 0 is dst, and operand 1 is src.
  struct Part {
    Offsets origin;
    Nest outer;
    Nest::Loop inner;   // dst's innermost loop
    Nest::Loop across;  // src's, when the two are to be transposed; else of extent 1
  };

  void add_part(const Offsets& origin, std::vector<Nest::Loop> loops);

  const Kernels* kernels_;
  Desc dst_;
  RowConverter convert_;
  int64_t src_size_, dst_size_;
  bool can_transpose_;
  std::vector<Part> parts_;
};

}  // namespace primserve
