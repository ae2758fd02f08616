#include <atomic>

#include "primitives/reference.h"

namespace primserve {
namespace {

using Op = ps_random_desc_t;

// SplitMix64 (Steele, Lea and Flood, 2014) hashes a counter that moves in steps of this size, so
// any value can be made without those before it, and none depends on the number of threads.
constexpr uint64_t kStep = 0x9e3779b97f4a7c15;

// The value at `index`, of as many random bits as the type has digits. So none rounds up to 1.
template <class Float>
Float uniform(uint64_t state, int64_t index) {
  constexpr int kDigits = std::numeric_limits<Float>::digits;
  uint64_t bits = state + uint64_t(index + 1) * kStep;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return Float(int64_t((bits ^ bits >> 31) >> (64 - kDigits))) / Float(int64_t{1} << kDigits);
}

// Returns the state, and moves it past the values of one execution.
uint64_t advance(const Args& args, int64_t count) {
  return std::atomic_ref(*args.get<uint64_t>(PS_ARG_SRC)).fetch_add(uint64_t(count) * kStep);
}

void check_op(const Request& request) {
  const Desc& dst = request.op<Op>().dst_desc;
  check(dst, "dst");
  require(dst.data_type == ps_f32 || dst.data_type == ps_f64, "expected f32 or f64, got ", dst);
}

std::vector<Argument> arguments(const Request& request) {
  return {{PS_ARG_SRC, row_major_desc({1}, ps_u64)}, {PS_ARG_DST, request.op<Op>().dst_desc, true}};
}

template <class Float>
void fill(int64_t count, int threads, const Args& args) {
  const uint64_t state = advance(args, count);
  Float* dst = args.get<Float>(PS_ARG_DST);
  // A value costs about as much as eight of an elementwise kernel's.
  parallel_ranges(threads, count, 8, [&](Range part, int) {
    for (int64_t i = part.begin; i < part.end; ++i) dst[i] = uniform<Float>(state, i);
  });
}

Runner dense(Request& request, const Kernels&) {
  Desc& dst = request.op<Op>().dst_desc;
  if (!resolve_layout(dst, row_major(dst.ndims))) return {};
  return std::bind_front(dst.data_type == ps_f32 ? fill<float> : fill<double>, element_count(dst),
                         request.threads);
}

Runner reference(Request& request, const Kernels&) {
  resolve_row_major({&request.op<Op>().dst_desc});
  return [dst = request.op<Op>().dst_desc](const Args& args) {
    const Tensor y(args, PS_ARG_DST, dst);
    const uint64_t state = advance(args, element_count(dst));
    for (int64_t i = 0; i < element_count(dst); ++i) {
      y.set(unravel(dst, i),
            dst.data_type == ps_f32 ? uniform<float>(state, i) : uniform<double>(state, i));
    }
  };
}

const Registration kFamily({
    .kind = ps_random,
    .op_query = ps_query_random_d,
    .op_size = sizeof(Op),
    .data_types = {ps_f32, ps_f64},
    .check = check_op,
    .arguments = arguments,
    .describe =
        [](const Request& r) { return describe_data(ps_prop_kind_undef, r.op<Op>().dst_desc, ""); },
    .implementations = {{"dense", dense}},
    .reference = reference,
});

}  // namespace
}  // namespace primserve
