#include "gemm/wide_matmul.h"

#include "platform/thread_pool.h"
#include "tensor/layout.h"

namespace primserve {
namespace {

using Op = ps_matmul_desc_t;

// Their factors fill half of the baseline's registers, and each sum is stored once for all of them.
constexpr int kRowsAtOnce = 8;

// Adds rows of the weights, each times its factor. The compiler vectorises this along the rows.
template <int kCount, class Number>
void add_rows(const Number* src, int64_t src_step, const Number* weights, int64_t weights_step,
              Number* __restrict sums, int64_t width) {
  Number factors[kCount];
  for (int k = 0; k < kCount; ++k) factors[k] = src[k * src_step];
  for (int64_t n = 0; n < width; ++n) {
    Number sum = sums[n];
    for (int k = 0; k < kCount; ++k) sum += factors[k] * weights[k * weights_step + n];
    sums[n] = sum;
  }
}

template <class Number>
void multiply_rows(const Op& op, int threads, const Args& args) {
  const Desc &a = op.src_desc, &b = op.weights_desc, &c = op.dst_desc;
  const int cols = c.ndims - 1, rows = cols - 1;
  const int64_t depth = a.dims[cols], width = c.dims[cols];
  parallel_ranges(threads, element_count(c, 0, cols), depth * width, [&](Range part, int) {
    for (int64_t row = part.begin; row < part.end; ++row) {
      Index at = {};
      for (int64_t axis = rows, left = row; axis >= 0; left /= c.dims[axis--])
        at[axis] = left % c.dims[axis];
      const int64_t first_factor = offset_of(a, at);
      Number* sums = args.get<Number>(PS_ARG_DST) + offset_of(c, at);
      at[rows] = 0;
      const int64_t first_weight = offset_of(b, at);
      const Number *src = args.get<Number>(PS_ARG_SRC), *weights = args.get<Number>(PS_ARG_WEIGHTS);
      std::fill_n(sums, width, 0);
      const int64_t a_step = stride(a, cols), b_step = stride(b, rows);
      const auto add = [&]<int kCount>(int64_t k) {
        add_rows<kCount>(src + first_factor + k * a_step, a_step,
                         weights + first_weight + k * b_step, b_step, sums, width);
      };
      int64_t k = 0;
      for (; k + kRowsAtOnce <= depth; k += kRowsAtOnce) add.template operator()<kRowsAtOnce>(k);
      for (; k < depth; ++k) add.template operator()<1>(k);
    }
  });
}

}  // namespace

bool is_wide_matmul(const Request& request) {
  const Op& op = request.op<Op>();
  const ps_data_type_t type = op.dst_desc.data_type;
  return size_of(type) == 8 && op.src_desc.data_type == type && op.weights_desc.data_type == type &&
         !present(op.bias_desc) && request.attr.leaves_values();
}

Runner plan_wide_matmul(Request& request, const Kernels&) {
  if (!is_wide_matmul(request)) return {};
  Op& op = request.op<Op>();
  const int rank = op.dst_desc.ndims;
  for (Desc* desc : {&op.src_desc, &op.weights_desc, &op.dst_desc})
    resolve_layout(*desc, row_major(rank));
  if (!is_plain(op.src_desc) || !is_contiguous(op.weights_desc, rank - 1) ||
      !is_contiguous(op.dst_desc, rank - 1))
    return {};
  // Sums and products that wrap have the same bits, whether they are signed or not.
  const auto multiply =
      op.dst_desc.data_type == ps_f64 ? multiply_rows<double> : multiply_rows<uint64_t>;
  return std::bind_front(multiply, op, request.threads);
}

}  // namespace primserve
