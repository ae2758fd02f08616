// Column-major C = op(A) op(B), with no gaps between columns.
#include "worker.h"

Case prepare(std::istream& words) {
  char ta, tb;
  int m, n, k;
  words >> ta >> tb >> m >> n >> k;
  const int lda = ta == 'N' ? m : k, ldb = tb == 'N' ? k : n;
  const auto a = random_floats(m * k, 1), b = random_floats(k * n, 2), c = random_floats(m * n, 3);
  const float one = 1, zero = 0;
  const auto run = [=] {
#ifdef ONEDNN
    // Its matrices are row-major, so the same bytes hold the transposed result.
    dnnl::sgemm(tb, ta, n, m, k, one, b.get(), ldb, a.get(), lda, zero, c.get(), m);
#else
    ok(ps_sgemm(&ta, &tb, &m, &n, &k, &one, a.get(), &lda, b.get(), &ldb, &zero, c.get(), &m));
#endif
  };
  return {"sgemm", run, [=] { return Floats(c.get(), c.get() + m * n); }};
}
