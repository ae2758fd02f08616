#include "primitives/normalization/columns.h"

#include "kernels/elementwise.h"
#include "tensor/axis_layout.h"

namespace primserve {
namespace {

// Both passes over a block of this many rows find it in L2, so the statistics read memory once.
constexpr int64_t kBlockRows = 128;

// Beyond this, a difference from the mean may overflow a float, and the factor underflow one.
constexpr double kHugeVariance = 1e60;

class ColumnNorm {
 public:
  ColumnNorm(Request& request, const Kernels& kernels, AxisLayout layout, float epsilon)
      : kernels_(&kernels),
        threads_(request.threads),
        images_(layout.outer),
        rows_(layout.count),
        cols_(layout.inner),
        blocks_(ceil_div(rows_, kBlockRows)),
        epsilon_(epsilon),
        partials_(request.reserve_scratch<float>(images_ * blocks_ * 2 * cols_)),
        terms_(request.reserve_scratch<float>(images_ * 3 * cols_)),
        exact_(request.reserve_scratch<double>(images_ * 2 * cols_)) {}

  void operator()(const Args& args) const {
    const float* src = args.get(PS_ARG_SRC);
    parallel_ranges(threads_, images_ * blocks_, kBlockRows * cols_, [&](Range part, int) {
      for (int64_t block = part.begin; block < part.end; ++block) measure(args, src, block);
    });
    parallel_ranges(threads_, images_ * cols_, 8 * blocks_, [&](Range part, int) {
      for (int64_t i = part.begin; i < part.end; ++i) combine(args, src, i / cols_, i % cols_);
    });
    parallel_ranges(threads_, images_ * rows_, cols_, [&](Range part, int) {
      for (int64_t image = part.begin / rows_; image * rows_ < part.end; ++image) {
        standardize(args, image,
                    {std::max(part.begin, image * rows_), std::min(part.end, (image + 1) * rows_)});
      }
    });
  }

 private:
  // Takes the means of a block's columns, and their sums of squared deviations.
  void measure(const Args& args, const float* src, int64_t block) const {
    const Range rows = piece(rows_, kBlockRows, block % blocks_);
    const float* x = src + (block / blocks_ * rows_ + rows.begin) * cols_;
    float *means = args.scratch(partials_) + block * 2 * cols_, *squares = means + cols_;
    const Axes axes{rows.size(), cols_, cols_};
    kernels_->reduce->reduce(Fold::kMean, x, means, axes);
    std::copy_n(means, cols_, squares);
    kernels_->reduce->reduce(Fold::kSquaredDeviation, x, squares, axes);
  }

  void combine(const Args& args, const float* src, int64_t image, int64_t col) const {
    const float* partials = args.scratch(partials_) + image * blocks_ * 2 * cols_ + col;
    const auto average = [&](auto term) {
      double sum = 0;
      for (int64_t block = 0; block < blocks_; ++block) {
        const float* own = partials + block * 2 * cols_;
        sum += term(double(piece(rows_, kBlockRows, block).size()), own[0], own[cols_]);
      }
      return sum / double(rows_);
    };
    double mean = average([](double count, double own, double) { return count * own; });
    double variance = average([&](double count, double own, double squares) {
      return squares + count * (own - mean) * (own - mean);
    });
    if (!std::isfinite(mean) || needs_double(float(mean), float(variance) + epsilon_)) {
      const Moments exact(src + image * rows_ * cols_ + col, 1, rows_, cols_);
      mean = exact.mean, variance = exact.variance;
    }
    double* exact = args.scratch<double>(exact_) + image * 2 * cols_ + col;
    exact[0] = mean, exact[cols_] = variance;
    // What a float lacks of the mean is taken off last, as a shift.
    const double factor = 1 / std::sqrt(variance + epsilon_);
    float* terms = args.scratch(terms_) + image * 3 * cols_ + col;
    terms[0] = float(mean), terms[cols_] = float(factor);
    terms[2 * cols_] = float((terms[0] - mean) * factor);
  }

  void standardize(const Args& args, int64_t image, Range rows) const {
    const double *means = args.scratch<double>(exact_) + image * 2 * cols_,
                 *variances = means + cols_;
    const bool is_huge =
        std::any_of(variances, variances + cols_, [](double v) { return v > kHugeVariance; });
    const float *terms = args.scratch(terms_) + image * 3 * cols_, *src = args.get(PS_ARG_SRC);
    float* dst = args.get(PS_ARG_DST);
    for (int64_t at = rows.begin * cols_; at < rows.end * cols_; at += cols_) {
      if (is_huge) {
        for (int64_t col = 0; col < cols_; ++col)
          dst[at + col] =
              float((src[at + col] - means[col]) / std::sqrt(variances[col] + epsilon_));
      } else {
        kernels_->elementwise->standardize(src + at, {terms, true}, 1, {terms + cols_, true},
                                           {terms + 2 * cols_, true}, dst + at, cols_);
      }
    }
  }

  const Kernels* kernels_;
  int threads_;
  int64_t images_, rows_, cols_, blocks_;
  float epsilon_;
  int64_t partials_, terms_, exact_;
};

}  // namespace

Runner plan_column_norm(Request& request, const Kernels& kernels, const Normalization& n) {
  if (n.prop_kind != ps_forward_inference || n.flags || !element_count(n.data)) return {};
  const auto layout = AxisLayout::of(n.data, 1u << n.channel_axis);
  if (!layout || layout->inner == 1) return {};
  return ColumnNorm(request, kernels, *layout, n.epsilon);
}

}  // namespace primserve
