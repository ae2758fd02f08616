#include "core/cpu.h"
#include "core/threads.h"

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
    ps_matmul_desc_t op = {
        ps_matmul, transposed_operand(transb, k, n, ldb), transposed_operand(transa, m, k, lda),
        {},        transposed_operand("N", m, n, ldc),    ps_f32};
    Attributes attr;
    attr.scales = {deref(alpha)};
    if (deref(beta) != 0) attr.post_ops.entries.push_back({ps_sum, *beta});
    if (m == 0 || n == 0) return;
    // As in BLAS, a zero alpha leaves A and B unread.
    if (*alpha == 0) {
      op.src_desc = row_major_desc({n, 0});
      op.weights_desc = row_major_desc({0, m});
    }
    require(C && (element_count(op.src_desc) == 0 || (A && B)), "a matrix is NULL");
    ps_engine engine{std::min(default_thread_count(), kMaxThreads)};
    const auto product = choose_best(Request(family_of(ps_matmul), &op, &engine, &attr));
    void* const data[] = {const_cast<float*>(B), const_cast<float*>(A), C};
    const std::unique_ptr<std::byte[]> scratchpad(new std::byte[product->scratchpad_size()]);
    product->execute(data, scratchpad.get());
  });
}
