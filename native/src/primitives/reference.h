// What the plain references are made of: one element at a time, in any layout, in double.
#pragma once

#include "core/arithmetic.h"
#include "platform/thread_pool.h"
#include "primitives/activation.h"
#include "primitives/selection.h"
#include "primitives/verbose.h"

namespace primserve {

// An argument, read and written by logical index.
class Tensor {
 public:
  Tensor(const Args& args, int role, const Desc& desc) : desc_(desc), data_(args.get<void>(role)) {}

  // A number goes through double, or through a 64-bit integer where integers must stay exact.
  template <class Number = double>
  Number at(const Index& index) const {
    return with_type(desc_.data_type, [&]<class T>(T) {
      return convert<Number>(static_cast<const T*>(data_)[offset_of(desc_, index)]);
    });
  }

  template <class Number>
  void set(const Index& index, Number value) const {
    with_type(desc_.data_type, [&]<class T>(T) {
      static_cast<T*>(data_)[offset_of(desc_, index)] = convert<T>(value);
    });
  }

  void copy(const Index& index, const Tensor& source, const Index& from) const {
    with_number(source.desc_.data_type,
                [&]<class Number>(Number) { set(index, source.at<Number>(from)); });
  }

 private:
  const Desc& desc_;
  void* data_;
};

// The scales and zero points of quantised arguments, at an index of dst.
class Quantizers {
 public:
  Quantizers(const Args& args, const Attributes& attr) : args_(args), attr_(attr) {}

  double scale(int role, const Index& at) const {
    const Desc& desc = attr_.quantization_of(role).scales;
    return present(desc) ? Tensor(args_, PS_ARG_SCALES + role, desc).at(at) : 1;
  }

  double zero(int role, const Index& at) const {
    const Desc& desc = attr_.quantization_of(role).zero_points;
    return present(desc) ? Tensor(args_, PS_ARG_ZERO_POINTS + role, desc).at(at) : 0;
  }

  double real(int role, const Index& at, double stored) const {
    return (stored - zero(role, at)) * scale(role, at);
  }

  // What a sum of (src - zero) * weights comes to, with the bias at `bias_at`.
  double product(double sum, const Index& at, const Desc& bias_desc, const Index& bias_at) const {
    const double bias = present(bias_desc) ? Tensor(args_, PS_ARG_BIAS, bias_desc).at(bias_at) : 0;
    const double unit = scale(PS_ARG_SRC, at) * scale(PS_ARG_WEIGHTS, at);
    return bias_desc.data_type == ps_s32 ? (sum + bias) * unit : sum * unit + bias;
  }

 private:
  const Args& args_;
  const Attributes& attr_;
};

// The index of an element, counted in row-major order.
Index unravel(const Desc& desc, int64_t position);

template <class Body>
void for_each_index(int threads, const Desc& desc, const Body& body) {
  // A reference spends on one element what a kernel spends on hundreds.
  parallel_ranges(threads, element_count(desc), 256, [&](Range part, int) {
    for (int64_t position = part.begin; position < part.end; ++position)
      body(unravel(desc, position));
  });
}

// Calls body(index) in row-major order, for a box of the sizes of `box`.
template <class Body>
void for_each_in_box(const Index& corner, const Desc& box, const Body& body) {
  for (int64_t position = 0, count = element_count(box); position < count; ++position) {
    Index at = unravel(box, position);
    std::ranges::transform(at, corner, at.begin(), std::plus());
    body(at);
  }
}

// The same tensor with one axis cut down to a single index.
inline Desc collapsed(Desc desc, int axis) {
  desc.dims[axis] = 1;
  return desc;
}

// The box of a tensor's elements that share one element of `shared`, which broadcasts to it.
inline Desc sharing(Desc desc, const Desc& shared) {
  for (int axis = 0; axis < desc.ndims; ++axis) {
    if (shared.dims[axis] != 1) desc.dims[axis] = 1;
  }
  return desc;
}

// Gives row-major layouts to descriptors of format `any`.
inline void resolve_row_major(std::initializer_list<Desc*> descs) {
  for (Desc* desc : descs) resolve_layout(*desc, row_major(desc->ndims));
}

// Stores value(index) at each index of dst, after the scales, post-ops and rounding of `attr`.
void write_results(const Args& args, const Attributes& attr, int threads, const Desc& dst,
                   const std::function<double(const Index&)>& value);

}  // namespace primserve
