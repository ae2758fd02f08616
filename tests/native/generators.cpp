// Random shapes, layouts and attributes.
#include "harness.h"

Shape random_shape(int rank) {
  Shape shape;
  for (int axis = 0; axis < rank; ++axis) shape.push_back(pick(1, rank > 2 ? 5 : 9));
  int64_t& chosen = shape[pick(0, rank - 1)];
  chosen = one_in(15) ? 0 : pick(1, 70);
  const int64_t size = element_count(row_major_desc(shape));
  if (size && one_in(8)) chosen *= 1 + 20000 / size;
  return shape;
}

Shape with_some_ones(Shape shape) {
  for (int64_t& dim : shape) dim = one_in(3) ? 1 : dim;
  return shape;
}

Order random_order(int rank) {
  Order order = row_major(rank);
  for (int i = rank - 1; i > 0; --i) std::swap(order[i], order[pick(0, i)]);
  return order;
}

Desc with_gaps(const Shape& shape, ps_data_type_t type, const Order& order) {
  Shape wider = shape;
  wider[order.back()] += pick(1, 5);
  const Desc whole = dense_desc(wider, type, order);
  return strided_desc(shape, type,
                      {blocking(whole).strides[0], blocking(whole).strides[0] + whole.ndims});
}

Desc random_layout(const Shape& shape, ps_data_type_t type) {
  const Order order = one_in(2) ? row_major(int(shape.size())) : random_order(int(shape.size()));
  return one_in(4) ? with_gaps(shape, type, order) : dense_desc(shape, type, order);
}

std::shared_ptr<ps_primitive_attr> random_attributes(const Shape& dst, const Order& order,
                                                     bool with_sum) {
  ps_post_ops_t chain;
  OK(ps_post_ops_create(&chain));
  const auto chain_owner = owned(chain, ps_post_ops_destroy);
  if (with_sum && one_in(5)) OK(ps_post_ops_append_sum(chain, 0.5f));
  for (int left = pick(0, 3); left > 0; --left) {
    if (one_in(2)) {
      const auto alg = pick<ps_alg_kind_t>(
          {ps_eltwise_relu, ps_eltwise_clip, ps_eltwise_gelu_erf, ps_eltwise_linear});
      // The bounds are wide, so that the largest result still reflects the size of the sums.
      OK(ps_post_ops_append_eltwise(chain, one_in(4) ? 2 : 1, alg,
                                    alg == ps_eltwise_relu ? 0 : -1.5f, 50));
      continue;
    }
    Shape sizes = one_in(2) ? dst : Shape(dst.size(), 1);
    if (one_in(2)) sizes[order.back()] = dst[order.back()];
    const Desc operand = dense_desc(sizes, ps_f32, order);
    const auto alg =
        pick<ps_alg_kind_t>({ps_binary_add, ps_binary_add, ps_binary_mul, ps_binary_sub});
    OK(ps_post_ops_append_binary(chain, alg, &operand));
  }
  ps_primitive_attr_t attr;
  OK(ps_primitive_attr_create(&attr));
  OK(ps_primitive_attr_set_post_ops(attr, chain));
  const float scale = 0.75f;
  if (with_sum && one_in(5)) OK(ps_primitive_attr_set_output_scales(attr, 1, 0, &scale));
  return owned(attr, ps_primitive_attr_destroy);
}
