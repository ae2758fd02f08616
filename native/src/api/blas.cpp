#include "gemm/sgemm.h"
#include "kernels/gemm.h"
#include "platform/cpu.h"
#include "platform/fp_mode.h"
#include "platform/topology.h"
#include "primitives/integer_gemm.h"

using namespace primserve;

namespace {

// The transpose of op(X), which has `rows` x `cols` and is stored column-major.
Desc transposed_operand(const char* trans, int rows, int cols, const int* leading,
                        ps_data_type_t type = ps_f32) {
  const char flag = deref(trans);
  const bool transposed = flag == 'T' || flag == 't';
  require(transposed || flag == 'N' || flag == 'n', "a transposition flag is N or T");
  const int64_t ld = deref(leading), least = std::max(1, transposed ? cols : rows);
  require(ld >= least, "expected a leading dimension of at least ", least, ", got ", ld);
  return strided_desc({cols, rows}, type, transposed ? Shape{1, ld} : Shape{ld, 1});
}

ps_status_t integer_gemm(const char* transa, const char* transb, const char* offsetc, const int* M,
                         const int* N, const int* K, const float* alpha, const int8_t* A,
                         const int* lda, const int8_t* ao, const void* B, const int* ldb,
                         const int8_t* bo, const float* beta, int32_t* C, const int* ldc,
                         const int32_t* co, ps_data_type_t b_type) {
  return guard([&] {
    const int m = deref(M), n = deref(N), k = deref(K);
    const char mode = char(deref(offsetc) | 0x20);
    require(mode == 'f' || mode == 'c' || mode == 'r', "offsetc is F, C or R");
    const IntegerGemm gemm{transposed_operand(transb, k, n, ldb, b_type),
                           transposed_operand(transa, m, k, lda, ps_s8),
                           transposed_operand("N", m, n, ldc, ps_s32),
                           strided_desc({n, m}, ps_s32, {mode == 'r', mode == 'c'}),
                           deref(bo),
                           deref(ao),
                           deref(alpha),
                           deref(beta)};
    if (m == 0 || n == 0 || k == 0) return;
    require(A && B && C && co, "a matrix or co is NULL");
    gemm.run(default_thread_count(), B, A, co, C);
  });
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
    const ScaledOutput c{C, stride(transposed_operand("N", m, n, ldc), 0), deref(alpha),
                         deref(beta)};
    if (m == 0 || n == 0) return;
    // As in BLAS, a zero alpha leaves A and B unread.
    const int k_read = c.alpha == 0 ? 0 : k;
    require(C && (k_read == 0 || (A && B)), "a matrix is NULL");
    ScratchLayout layout;
    const Sgemm sgemm(layout, usable_kernels().front(), default_thread_count(), n, m, k_read);
    struct alignas(kAlignment) Line {
      std::byte bytes[kAlignment];
    };
    const std::unique_ptr<Line[]> memory(new Line[layout.scratch_bytes / kAlignment]);
    const FlushDenormals flush;
    sgemm.run({reinterpret_cast<std::byte*>(memory.get())}, {B, stride(left, 0), stride(left, 1)},
              Matrix{A, stride(right, 0), stride(right, 1)}, c);
  });
}

ps_status_t ps_gemm_s8u8s32(const char* transa, const char* transb, const char* offsetc,
                            const int* M, const int* N, const int* K, const float* alpha,
                            const int8_t* A, const int* lda, const int8_t* ao, const uint8_t* B,
                            const int* ldb, const int8_t* bo, const float* beta, int32_t* C,
                            const int* ldc, const int32_t* co) {
  return integer_gemm(transa, transb, offsetc, M, N, K, alpha, A, lda, ao, B, ldb, bo, beta, C, ldc,
                      co, ps_u8);
}

ps_status_t ps_gemm_s8s8s32(const char* transa, const char* transb, const char* offsetc,
                            const int* M, const int* N, const int* K, const float* alpha,
                            const int8_t* A, const int* lda, const int8_t* ao, const int8_t* B,
                            const int* ldb, const int8_t* bo, const float* beta, int32_t* C,
                            const int* ldc, const int32_t* co) {
  return integer_gemm(transa, transb, offsetc, M, N, K, alpha, A, lda, ao, B, ldb, bo, beta, C, ldc,
                      co, ps_s8);
}
