// Grid sampling, RoI pooling and the Fourier transform.
#include "harness.h"

namespace {

// Mostly near [low, high], and now and then a value that no image is ready for.
double coordinate(float low, float high) {
  return one_in(40) ? pick<double>({NAN, INFINITY, -INFINITY, 3e38, -1e9}) : pick_real(low, high);
}

Desc image_layout(const Shape& shape) {
  return dense_desc(shape, ps_f32, channels_last(int(shape.size())));
}

}  // namespace

TEST(grid_sample, 60) {
  const int rank = pick(1, 3), batch = pick(0, 2), channels = pick(1, 70), points = pick(0, 90);
  Shape from = {batch, channels};
  for (int axis = 0; axis < rank; ++axis) from.push_back(pick(1, 5));
  const Desc src = image_layout(from), dst = image_layout({batch, channels, points});
  const Desc grid = dense_desc({batch, points, rank}, ps_f32, random_order(3));
  ps_grid_sample_desc_t op;
  OK(ps_grid_sample_desc_init(&op, pick(family_of(ps_grid_sample).algorithms), &src, &grid, &dst,
                              ps_padding_kind_t(pick(0, 2)), pick(0, 1)));
  compare(&op, {.of_largest = 1e-5, .values = {{PS_ARG_SRC_1, [] { return coordinate(-3, 3); }}}});
}

TEST(roi_pooling, 60) {
  const int batch = pick(1, 2), channels = pick(1, 40), count = pick(0, 6);
  const Desc src = image_layout({batch, channels, pick(1, 14), pick(1, 14)});
  const Desc dst = image_layout({count, channels, pick(1, 3), pick(1, 3)});
  const Desc rois = row_major_desc({count, 4}), images = row_major_desc({count}, ps_s64);
  ps_roi_pooling_desc_t op;
  OK(ps_roi_pooling_desc_init(&op, pick(family_of(ps_roi_pooling).algorithms), &src, &rois, &images,
                              &dst, pick_real(0.5, 1.5), pick<int>({0, 0, 2, 7}), pick(0, 1)));
  compare(&op, {.of_largest = 1e-5,
                .values = {{PS_ARG_SRC_1, [] { return coordinate(-4, 16); }},
                           {PS_ARG_SRC_2, [=] { return pick(0, batch - 1); }}}});
}

TEST(fft, 30) {
  const int length = one_in(3) ? 1 << pick(0, 6) : pick(0, 50);
  const Desc data = row_major_desc({pick(0, 12), length, 2}, one_in(3) ? ps_f64 : ps_f32);
  ps_fft_desc_t op;
  OK(ps_fft_desc_init(&op, &data, pick(0, 1)));
  compare(&op, {.of_largest = 1e-6});
}
