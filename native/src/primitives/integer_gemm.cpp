#include "primitives/integer_gemm.h"

#include "kernels/gemm.h"

namespace primserve {
namespace {

// The sum along `axis` for each index of the other axis, times `factor`.
Shape scaled_sums(const Desc& matrix, const void* data, int axis, int64_t factor) {
  Shape sums(matrix.dims[!axis]);
  const int64_t line_step = stride(matrix, !axis), step = stride(matrix, axis);
  for (int64_t line = 0; factor && line < std::ssize(sums); ++line) {
    const uint8_t* values = static_cast<const uint8_t*>(data) + line * line_step;
    for (int64_t k = 0; k < matrix.dims[axis]; ++k)
      sums[line] +=
          factor * (matrix.data_type == ps_s8 ? int8_t(values[k * step]) : values[k * step]);
  }
  return sums;
}

// Row-major A B in 64 bits. K is cut into parts whose sums fit in 32.
Shape wide_matmul(int threads, Desc a, const void* a_data, Desc b, const void* b_data) {
  ps_engine engine{threads};
  const Desc result = row_major_desc({a.dims[0], b.dims[1]}, ps_s32);
  Shape totals(element_count(result));
  std::vector<int32_t> part(totals.size());
  for (int64_t done = 0, depth = a.dims[1]; done < depth; done += kMaxInt8Depth) {
    const int64_t k = std::min(kMaxInt8Depth, depth - done);
    a = strided_desc({a.dims[0], k}, a.data_type, {stride(a, 0), stride(a, 1)});
    b = strided_desc({k, b.dims[1]}, b.data_type, {stride(b, 0), stride(b, 1)});
    const ps_matmul_desc_t op = {ps_matmul, a, b, {}, result, ps_s32};
    const auto matmul = choose_best(Request(family_of(ps_matmul), &op, &engine, nullptr));
    const std::unique_ptr<std::byte[]> scratchpad(new std::byte[matmul->scratchpad_size()]);
    void* const data[] = {static_cast<std::byte*>(const_cast<void*>(a_data)) + done * stride(a, 1),
                          static_cast<std::byte*>(const_cast<void*>(b_data)) + done * stride(b, 0),
                          part.data()};
    matmul->execute(data, scratchpad.get());
    for (size_t i = 0; i < part.size(); ++i) totals[i] += part[i];
  }
  return totals;
}

}  // namespace

void IntegerGemm::run(int threads, const void* a_data, const void* b_data, const int32_t* offsets,
                      int32_t* c_data) const {
  const Shape products = wide_matmul(threads, a, a_data, b, b_data);
  const Shape by_row = scaled_sums(a, a_data, 1, b_offset),
              by_col = scaled_sums(b, b_data, 0, a_offset);
  for (int64_t i = 0; i < c.dims[0]; ++i) {
    for (int64_t j = 0; j < c.dims[1]; ++j) {
      const int64_t sum =
          products[i * c.dims[1] + j] + by_row[i] + by_col[j] + a_offset * b_offset * a.dims[1];
      int32_t& result = c_data[i * stride(c, 0) + j];
      const double old = beta == 0 ? 0 : beta * result;
      result = convert<int32_t>(alpha * double(sum) + old +
                                offsets[i * stride(c_offsets, 0) + j * stride(c_offsets, 1)]);
    }
  }
}

}  // namespace primserve
