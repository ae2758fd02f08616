#include <bit>
#include <complex>
#include <numbers>

#include "platform/scratch.h"
#include "primitives/reference.h"

namespace primserve {
namespace {

using Op = ps_fft_desc_t;
using Complex = std::complex<double>;

void check_op(const Request& request) {
  const Desc& data = request.op<Op>().data_desc;
  check(data, "src");
  require(data.ndims == 3 && data.dims[2] == 2 && is_float(data.data_type),
          "expected floats [R, N, 2], got ", data);
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  return describe_data(ps_prop_kind_undef, op.data_desc, join("inverse:", op.inverse));
}

// exp(-2 pi i k / n), which is exact on the axes, so that a real result has no imaginary part.
Complex root_of_unity(int64_t k, int64_t n) {
  k %= n;
  const Complex root = std::polar(1.0, -2 * std::numbers::pi * double(k) / double(n));
  return 4 * k % n ? root : Complex(std::round(root.real()), std::round(root.imag()));
}

// The standard product checks each result for NaN, which prevents vectorisation.
Complex times(Complex a, Complex b) {
  return {a.real() * b.real() - a.imag() * b.imag(), a.real() * b.imag() + a.imag() * b.real()};
}

// The forward transform in place, for a power of two. `roots` has the first size / 2 of them.
void radix2(Complex* x, int64_t size, const Complex* roots) {
  for (int64_t i = 1, reversed = 0; i < size; ++i) {
    int64_t bit = size / 2;
    for (; reversed & bit; bit /= 2) reversed ^= bit;
    reversed |= bit;
    if (i < reversed) std::swap(x[i], x[reversed]);
  }
  for (int64_t half = 1; half < size; half *= 2) {
    const int64_t step = size / 2 / half;
    for (Complex* low = x; low != x + size; low += 2 * half) {
      for (int64_t i = 0; i < half; ++i) {
        const Complex turned = times(low[half + i], roots[i * step]);
        low[half + i] = low[i] - turned;
        low[i] += turned;
      }
    }
  }
}

// A length that is no power of two becomes a convolution with a chirp (Bluestein's algorithm).
// The tables are made on each run, in the scratchpad: they cost about as much as one row.
template <class T>
class Fft {
 public:
  explicit Fft(Request& request)
      : op_(request.op<Op>()),
        threads_(std::clamp(op_.data_desc.dims[0], 1, request.threads)),
        length_(op_.data_desc.dims[1]),
        has_chirp_((length_ & (length_ - 1)) != 0),
        size_(has_chirp_ ? int64_t(std::bit_ceil(uint64_t(2 * length_ - 1))) : length_),
        roots_(request.reserve_scratch<Complex>(size_ / 2)),
        chirp_(request.reserve_scratch<Complex>(has_chirp_ * length_)),
        filter_(request.reserve_scratch<Complex>(has_chirp_ * size_)),
        rows_(request, threads_, size_) {}

  void operator()(const Args& args) const {
    if (element_count(op_.data_desc) == 0) return;
    make_tables(args);
    // The inverse is the conjugate of the transform of the conjugate.
    const double sign = op_.inverse ? -1 : 1, scale = op_.inverse ? 1 / double(length_) : 1;
    parallel_ranges(threads_, op_.data_desc.dims[0], 16 * size_, [&](Range part, int thread) {
      Complex* x = rows_.of(args, thread);
      for (int64_t row = part.begin; row < part.end; ++row) {
        const T* src = args.get<T>(PS_ARG_SRC) + row * length_ * 2;
        T* dst = args.get<T>(PS_ARG_DST) + row * length_ * 2;
        for (int64_t i = 0; i < length_; ++i) x[i] = {src[2 * i], sign * src[2 * i + 1]};
        has_chirp_ ? bluestein(args, x) : radix2(x, size_, args.scratch<Complex>(roots_));
        for (int64_t i = 0; i < length_; ++i) {
          dst[2 * i] = T(scale * x[i].real());
          dst[2 * i + 1] = T(scale * sign * x[i].imag());
        }
      }
    });
  }

 private:
  void make_tables(const Args& args) const {
    Complex *roots = args.scratch<Complex>(roots_), *chirp = args.scratch<Complex>(chirp_);
    for (int64_t i = 0; i < size_ / 2; ++i) roots[i] = root_of_unity(i, size_);
    if (!has_chirp_) return;
    Complex* filter = args.scratch<Complex>(filter_);
    std::fill_n(filter, size_, 0);
    for (int64_t i = 0; i < length_; ++i) {
      chirp[i] = root_of_unity(i * i, 2 * length_);
      filter[i] = filter[(size_ - i) % size_] = std::conj(chirp[i]) / double(size_);
    }
    radix2(filter, size_, roots);
  }

  void bluestein(const Args& args, Complex* x) const {
    const Complex *roots = args.scratch<Complex>(roots_), *chirp = args.scratch<Complex>(chirp_);
    const Complex* filter = args.scratch<Complex>(filter_);
    for (int64_t i = 0; i < size_; ++i) x[i] = i < length_ ? times(x[i], chirp[i]) : 0;
    radix2(x, size_, roots);
    for (int64_t i = 0; i < size_; ++i) x[i] = std::conj(times(x[i], filter[i]));
    radix2(x, size_, roots);
    for (int64_t i = 0; i < length_; ++i) x[i] = times(std::conj(x[i]), chirp[i]);
  }

  Op op_;
  int threads_;
  int64_t length_;
  bool has_chirp_;
  int64_t size_, roots_, chirp_, filter_;
  PerThread<Complex> rows_;
};

Runner by_radix2(Request& request, const Kernels&) {
  Desc& data = request.op<Op>().data_desc;
  if (!resolve_layout(data, row_major(3)) || is_narrow_float(data.data_type)) return {};
  return data.data_type == ps_f32 ? Runner(Fft<float>(request)) : Runner(Fft<double>(request));
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  resolve_row_major({&op.data_desc});
  return [op, threads = request.threads](const Args& args) {
    const Tensor x(args, PS_ARG_SRC, op.data_desc), y(args, PS_ARG_DST, op.data_desc);
    const int64_t length = op.data_desc.dims[1];
    for_each_index(threads, op.data_desc, [&](const Index& at) {
      Complex sum = 0;
      for (int64_t i = 0; i < length; ++i) {
        const Complex root = root_of_unity(i * at[1], length);
        sum += Complex(x.at({at[0], i, 0}), x.at({at[0], i, 1})) *
               (op.inverse ? std::conj(root) / double(length) : root);
      }
      y.set(at, at[2] ? sum.imag() : sum.real());
    });
  };
}

const Registration kFamily({
    .kind = ps_fft,
    .op_query = ps_query_fft_d,
    .op_size = sizeof(Op),
    .reorderable = descs<Op, &Op::data_desc>,
    .data_types = {ps_f32, ps_f64},
    .check = check_op,
    .arguments = data_arguments<Op>,
    .describe = describe,
    .implementations = {{"radix2", by_radix2}},
    .reference = reference,
});

}  // namespace
}  // namespace primserve
