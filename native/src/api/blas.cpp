#include "core/cpu.h"
#include "core/primitive.h"
#include "drivers/streamed.h"

using namespace primserve;

namespace {

// The transpose of op(X), which has `rows` x `cols` and is stored column-major.
Desc transposed_operand(const char* trans, int rows, int cols, const int* leading) {
  const char flag = deref(trans);
  const bool transposed = flag == 'T' || flag == 't';
  require(transposed || flag == 'N' || flag == 'n', "a transposition flag is N or T");
  const int64_t ld = deref(leading), least = std::max(1, transposed ? cols : rows);
  require(ld >= least, "expected a leading dimension of at least ", least, ", got ", ld);
  return strided_desc({cols, rows}, ps_f32, transposed ? Shape{1, ld} : Shape{ld, 1});
}

}  // namespace

// Column-major C = A B is the row-major product of B's transpose and A's.
ps_status_t ps_sgemm(const char* transa, const char* transb, const int* M, const int* N,
                     const int* K, const float* alpha, const float* A, const int* lda,
                     const float* B, const int* ldb, const float* beta, float* C, const int* ldc) {
  return guard([&] {
    const int m = deref(M), n = deref(N), k = deref(K);
    const Desc left = transposed_operand(transb, k, n, ldb),
               right = transposed_operand(transa, m, k, lda);
    const Result c{C, stride(transposed_operand("N", m, n, ldc), 0), deref(alpha), deref(beta)};
    if (m == 0 || n == 0) return;
    // As in BLAS, a zero alpha leaves A and B unread.
    const int depth = c.alpha == 0 ? 0 : k;
    require(C && (depth == 0 || (A && B)), "a matrix is NULL");
    const StreamedProduct product(*usable_kernels().front(), default_thread_count(), {n, m, depth});
    struct alignas(kAlignment) Line {
      float values[kAlignment / sizeof(float)];
    };
    const std::unique_ptr<Line[]> scratch(
        new Line[ceil_div(product.scratch_floats() * sizeof(float), kAlignment)]);
    const FlushDenormals flush;
    product.run({B, stride(left, 0), stride(left, 1)}, {A, stride(right, 0), stride(right, 1)}, c,
                reinterpret_cast<float*>(scratch.get()));
  });
}
