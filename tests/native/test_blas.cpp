// The GEMMs on bytes, against their definition in 64-bit integers.
#include "harness.h"

namespace {

template <class T, class Gemm>
void check_gemm(Gemm gemm) {
  // Extreme values and a long sum pass 2^24, and at the longest even 2^31.
  const bool is_extreme = one_in(4);
  const int m = pick(1, is_extreme ? 5 : 20), n = pick(1, is_extreme ? 2 : 20),
            k = is_extreme ? pick(600, 140000) : pick(1, 600);
  const char transa = "NnTt"[pick(0, 3)], transb = "NnTt"[pick(0, 3)], mode = "FfCcRr"[pick(0, 5)];
  const bool ta = std::toupper(transa) == 'T', tb = std::toupper(transb) == 'T';
  const int lda = (ta ? k : m) + pick(0, 2), ldb = (tb ? n : k) + pick(0, 2), ldc = m + pick(0, 2);
  std::vector<int8_t> a(lda * (ta ? m : k));
  std::vector<T> b(ldb * (tb ? k : n));
  std::vector<int32_t> c(ldc * n), co(std::max(m, n));
  for (int8_t& x : a) x = int8_t(is_extreme ? pick(125, 127) : pick(-128, 127));
  for (T& x : b) x = T(is_extreme ? std::numeric_limits<T>::max() - pick(0, 2) : pick(0, 255));
  for (int32_t& x : c) x = pick(-100000000, 100000000);
  for (int32_t& x : co) x = pick(-100000000, 100000000);
  const int8_t ao = int8_t(one_in(2) ? 0 : pick(-128, 127)),
               bo = int8_t(one_in(2) ? 0 : pick(-128, 127));
  const float alpha = pick<float>({1, 1, 0.5f, -2}), beta = pick<float>({0, 1, -0.5f});
  std::vector<int32_t> expected = c;
  for (int j = 0; j < n; ++j) {
    for (int i = 0; i < m; ++i) {
      int64_t sum = 0;
      for (int p = 0; p < k; ++p) {
        sum += (a[ta ? p + i * lda : i + p * lda] + ao) * (b[tb ? j + p * ldb : p + j * ldb] + bo);
      }
      const int offset = co[std::toupper(mode) == 'C' ? i : std::toupper(mode) == 'R' ? j : 0];
      const double value = alpha * double(sum) + beta * double(c[i + j * ldc]) + offset;
      expected[i + j * ldc] =
          int32_t(std::clamp<double>(std::nearbyint(value), INT32_MIN, INT32_MAX));
    }
  }
  const auto run = [&](const char* offsetc, int inner, int leading) {
    return gemm(&transa, &transb, offsetc, &m, &n, &inner, &alpha, a.data(), &lda, &ao, b.data(),
                &ldb, &bo, &beta, c.data(), &leading, co.data());
  };
  // None of these may touch C.
  FAILS(run("X", k, ldc), ps_invalid_arguments);
  FAILS(run(nullptr, k, ldc), ps_invalid_arguments);
  FAILS(run(&mode, -1, ldc), ps_invalid_arguments);
  FAILS(run(&mode, k, m - 1), ps_invalid_arguments);
  OK(run(&mode, 0, ldc));
  OK(run(&mode, k, ldc));
  CHECK(c == expected);
}

}  // namespace

TEST(gemm_s8u8s32_is_exact, 24) { check_gemm<uint8_t>(ps_gemm_s8u8s32); }
TEST(gemm_s8s8s32_is_exact, 24) { check_gemm<int8_t>(ps_gemm_s8s8s32); }

TEST(an_int8_matmul_of_any_layouts_runs_on_the_kernel, 10) {
  const int m = pick(1, 30), n = pick(1, 30), k = pick(1, 512);
  const Desc a = random_layout({m, k}, ps_u8), b = random_layout({k, n}, ps_s8),
             c = row_major_desc({m, n}, ps_s32);
  ps_matmul_desc_t op;
  OK(ps_matmul_desc_init(&op, &a, &b, nullptr, &c));
  compare(&op, {.expected = k == 1 || stride(a, 1) == 1 ? "int8" : "reordered"});
}
