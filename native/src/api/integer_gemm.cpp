// The GEMMs on bytes. A matmul gives the products, and the offsets are applied to its results.
#include "core/cpu.h"
#include "core/primitive.h"

using namespace primserve;

namespace {

// Sums of this many products of 255 and 128 fit in 32 bits.
constexpr int64_t kExactDepth = 65536;

// The lines of an operand that meet in the product: A's rows, or B's columns.
template <class T>
struct Factor {
  Factor(const char* trans, bool is_left, int lines, int depth, const T* data, const int* leading)
      : data(data), lines(lines) {
    const char flag = char(deref(trans) | 0x20);
    require(flag == 'n' || flag == 't', "a transposition flag is N or T");
    const bool runs_along_depth = (flag == 't') == is_left;
    const int least = std::max(1, runs_along_depth ? depth : lines);
    const int64_t step = (runs_along_depth ? line_step : depth_step) = deref(leading);
    require(step >= least, "a leading dimension is ", step, ", below ", least);
  }

  Shape sums(int64_t depth) const {
    Shape totals(lines);
    for (int64_t line = 0; line < lines; ++line) {
      for (int64_t k = 0; k < depth; ++k) totals[line] += data[line * line_step + k * depth_step];
    }
    return totals;
  }

  static constexpr ps_data_type_t kType = std::is_signed_v<T> ? ps_s8 : ps_u8;
  const T* data;
  int64_t lines, line_step = 1, depth_step = 1;
};

// Column-major, as the row-major product of B's transpose and A's.
template <class T>
Shape multiply(const Factor<int8_t>& a, const Factor<T>& b, int64_t depth) {
  ps_engine engine{default_thread_count()};
  const Desc result = row_major_desc({b.lines, a.lines}, ps_s32);
  Shape totals(element_count(result));
  std::vector<int32_t> part(totals.size());
  std::shared_ptr<const Operation> product;
  std::unique_ptr<std::byte[]> scratchpad;
  for (int64_t done = 0; done < depth; done += kExactDepth) {
    const int64_t k = std::min(kExactDepth, depth - done);
    if (!product || k < kExactDepth) {
      const ps_matmul_desc_t op = {ps_matmul,
                                   strided_desc({b.lines, k}, b.kType, {b.line_step, b.depth_step}),
                                   strided_desc({k, a.lines}, a.kType, {a.depth_step, a.line_step}),
                                   {},
                                   result,
                                   ps_s32};
      product = choose_best(Request(family_of(ps_matmul), &op, &engine, nullptr));
      scratchpad.reset(new std::byte[product->scratchpad_size()]);
    }
    void* const data[] = {const_cast<T*>(b.data + done * b.depth_step),
                          const_cast<int8_t*>(a.data + done * a.depth_step), part.data()};
    product->execute(data, scratchpad.get());
    for (size_t i = 0; i < part.size(); ++i) totals[i] += part[i];
  }
  return totals;
}

template <class T>
ps_status_t integer_gemm(const char* transa, const char* transb, const char* offsetc, const int* M,
                         const int* N, const int* K, const float* alpha, const int8_t* A,
                         const int* lda, const int8_t* ao, const T* B, const int* ldb,
                         const int8_t* bo, const float* beta, int32_t* C, const int* ldc,
                         const int32_t* co) {
  return guard([&] {
    const int m = deref(M), n = deref(N), k = deref(K);
    require(m >= 0 && n >= 0 && k >= 0, "a matrix has a negative extent");
    const Factor a(transa, true, m, k, A, lda);
    const Factor b(transb, false, n, k, B, ldb);
    const Factor c("N", true, m, n, C, ldc);
    const char mode = char(deref(offsetc) | 0x20);
    require(mode == 'f' || mode == 'c' || mode == 'r', "offsetc is F, C or R");
    const double scale = deref(alpha), old_scale = deref(beta);
    const int64_t a_offset = deref(ao), b_offset = deref(bo);
    if (m == 0 || n == 0 || k == 0) return;
    require(A && B && C && co, "a matrix or co is NULL");
    const Shape products = multiply(a, b, k);
    const Shape a_sums = a.sums(b_offset ? k : 0), b_sums = b.sums(a_offset ? k : 0);
    for (int64_t j = 0; j < n; ++j) {
      for (int64_t i = 0; i < m; ++i) {
        const int64_t sum =
            products[j * m + i] + b_offset * a_sums[i] + a_offset * (b_sums[j] + b_offset * k);
        int32_t& result = C[i + j * c.depth_step];
        const double old = old_scale == 0 ? 0 : old_scale * result;
        result = convert<int32_t>(scale * double(sum) + old +
                                  co[mode == 'c'   ? i
                                     : mode == 'r' ? j
                                                   : 0]);
      }
    }
  });
}

}  // namespace

ps_status_t ps_gemm_s8u8s32(const char* transa, const char* transb, const char* offsetc,
                            const int* M, const int* N, const int* K, const float* alpha,
                            const int8_t* A, const int* lda, const int8_t* ao, const uint8_t* B,
                            const int* ldb, const int8_t* bo, const float* beta, int32_t* C,
                            const int* ldc, const int32_t* co) {
  return integer_gemm(transa, transb, offsetc, M, N, K, alpha, A, lda, ao, B, ldb, bo, beta, C, ldc,
                      co);
}

ps_status_t ps_gemm_s8s8s32(const char* transa, const char* transb, const char* offsetc,
                            const int* M, const int* N, const int* K, const float* alpha,
                            const int8_t* A, const int* lda, const int8_t* ao, const int8_t* B,
                            const int* ldb, const int8_t* bo, const float* beta, int32_t* C,
                            const int* ldc, const int32_t* co) {
  return integer_gemm(transa, transb, offsetc, M, N, K, alpha, A, lda, ao, B, ldb, bo, beta, C, ldc,
                      co);
}
