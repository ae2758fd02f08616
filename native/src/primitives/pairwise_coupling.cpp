// Wu, Lin and Weng, "Probability estimates for multi-class classification by pairwise coupling",
// algorithm 2. With r(i, j) the probability that i beats j, it minimises p'Qp over the p that sum
// to 1, where Q(i, j) = -r(i, j) r(j, i), and Q(i, i) is the sum of all r(j, i) squared.
#include "platform/scratch.h"
#include "primitives/reference.h"

namespace primserve {
namespace {

using Op = ps_pairwise_coupling_desc_t;

// LIBSVM's rule for stopping. It is loose, so any other rule would change the third digit.
constexpr double kTolerance = 0.005;
constexpr int64_t kLeastSweepLimit = 100;

void check_op(const Request& request) {
  const Desc &src = request.op<Op>().src_desc, &dst = request.op<Op>().dst_desc;
  check(src, "src");
  check(dst, "dst");
  const int64_t classes = dst.dims[1];
  require(all_f32({&src, &dst}) && dst.ndims == 2 && classes >= 2 &&
              shape(src) == Shape{dst.dims[0], classes * (classes - 1) / 2},
          "expected f32 with a column for each pair of the classes of dst ", dst, ", got ", src);
}

std::vector<Argument> arguments(const Request& request) {
  const Op& op = request.op<Op>();
  return {{PS_ARG_SRC, op.src_desc}, {PS_ARG_DST, op.dst_desc, true}};
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  return join("undef,fsrc:", format_name(op.src_desc), ",,", shape_text(op.dst_desc));
}

// At the minimum, every entry of Qp equals p'Qp. Each step makes that so for one class.
void minimise(int64_t k, const double* q, double* p) {
  const auto qp = [&](int64_t i) { return std::inner_product(p, p + k, q + i * k, 0.0); };
  std::fill_n(p, k, 1.0 / double(k));
  for (int64_t sweep = 0; sweep < std::max(k, kLeastSweepLimit); ++sweep) {
    double pqp = 0, error = 0;
    for (int64_t i = 0; i < k; ++i) pqp += p[i] * qp(i);
    for (int64_t i = 0; i < k; ++i) error = std::max(error, std::abs(qp(i) - pqp));
    if (error < kTolerance / double(k) && pqp == pqp) return;
    for (int64_t i = 0; i < k; ++i) {
      const double own = qp(i), step = (pqp - own) / q[i * k + i], total = 1 + step;
      pqp = (pqp + step * (own + pqp)) / (total * total);
      p[i] += step;
      std::transform(p, p + k, p, [&](double share) { return share / total; });
    }
  }
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  resolve_row_major({&op.src_desc, &op.dst_desc});
  const int64_t k = op.dst_desc.dims[1];
  const PerThread<double> room(request, k * k + k);
  return [op, k, room, threads = request.threads](const Args& args) {
    const Tensor x(args, PS_ARG_SRC, op.src_desc), y(args, PS_ARG_DST, op.dst_desc);
    parallel_ranges(threads, op.dst_desc.dims[0], 32 * k * k, [&](Range rows, int thread) {
      double *q = room.of(args, thread), *p = q + k * k;
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        std::fill_n(q, k * k, 0.0);
        for (int64_t i = 0, pair = 0; i < k; ++i) {
          for (int64_t j = i + 1; j < k; ++j) {
            const double wins = x.at({row, pair++}), loses = 1 - wins;
            q[i * k + j] = q[j * k + i] = -wins * loses;
            q[i * k + i] += loses * loses;
            q[j * k + j] += wins * wins;
          }
        }
        minimise(k, q, p);
        for (int64_t i = 0; i < k; ++i) y.set({row, i}, p[i]);
      }
    });
  };
}

const Registration kFamily({
    .kind = ps_pairwise_coupling,
    .op_query = ps_query_pairwise_coupling_d,
    .op_size = sizeof(Op),
    .data_types = {ps_f32},
    .check = check_op,
    .arguments = arguments,
    .describe = describe,
    .implementations = {},
    .reference = reference,
});

}  // namespace
}  // namespace primserve
