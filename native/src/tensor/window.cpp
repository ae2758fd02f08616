#include "tensor/window.h"

#include <climits>

namespace primserve {

Range WindowAxis::interior() const {
  const int64_t begin = std::min(output, ceil_div(pad, stride));
  const int64_t room = input + pad - 1 - (kernel - 1) * spacing;
  return {begin, std::clamp(room < 0 ? 0 : room / stride + 1, begin, output)};
}

Window::Window(const Desc& src, const Desc& dst, const int* kernel, const int* strides,
               const int* dilates, const ps_dims_t* padding)
    : rank(src.ndims - 2), batch(src.dims[0]), batch_stride(stride(src, 0)) {
  require(rank >= 1 && rank <= 3 && dst.ndims == src.ndims && dst.dims[0] == batch, "src ", src,
          " and dst ", dst, " need the same batch, and 1 to 3 spatial dimensions");
  double taps = 1;
  for (int i = 0; i < rank; ++i) {
    WindowAxis& axis = axes[3 - rank + i];
    axis = {src.dims[2 + i],         dst.dims[2 + i], kernel[i],         strides[i],
            dilates[i] + int64_t{1}, padding[0][i],   stride(src, 2 + i)};
    require(axis.kernel > 0 && axis.stride > 0 && axis.spacing > 0 && axis.pad >= 0 &&
                padding[1][i] > -axis.stride,
            "a window's kernel, stride, dilation or padding is out of range");
    const int64_t span = (axis.kernel - 1) * axis.spacing + 1;
    const int64_t padded = axis.input + axis.pad + padding[1][i];
    require(padded >= span, "a window of ", span, " does not fit a padded size of ", padded);
    const int64_t expected = (padded - span) / axis.stride + 1;
    require(axis.output == expected, "expected an output size of ", expected, ", got ",
            axis.output);
    taps *= double(axis.kernel);
  }
  require(taps <= INT_MAX, "the window is too large");
}

std::string Window::describe(bool with_dilation) const {
  std::string text;
  for (int i = 3 - rank; i < 3; ++i) {
    const WindowAxis& a = axes[i];
    const char x = "dhw"[i];
    text += join("_i", x, a.input, "o", x, a.output, "k", x, a.kernel, "s", x, a.stride,
                 with_dilation ? join("d", x, a.spacing - 1) : "", "p", x, a.pad);
  }
  return text;
}

}  // namespace primserve
