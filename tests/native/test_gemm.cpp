// Matmul, attention, inner product and sgemm.
#include <bit>
#include <cstring>

#include "core/attributes.h"
#include "gemm/block_formats.h"
#include "harness.h"

namespace {

int pick_size(int largest) { return one_in(20) ? 0 : pick(1, largest); }

void want_some_rows(ps_primitive_attr_t attr, Shape rows) {
  rows.back() = 1;
  const Desc flags = row_major_desc(rows, ps_boolean);
  OK(ps_primitive_attr_set_live_rows(attr, &flags));
}

// Flags come in runs of all lengths.
Comparison with_flags() {
  Comparison how = kSums;
  const auto flag = [on = one_in(2), odds = pick(2, 20)]() mutable { return on ^= one_in(odds); };
  how.values = {{PS_ARG_LIVE_ROWS, flag}, {PS_ARG_LIVE_KEYS, flag}};
  return how;
}

void compare_matmul(Shape batch, int m, int k, int n) {
  Shape a = batch, b = one_in(2) ? Shape(batch.size(), 1) : batch, c = batch;
  for (size_t i = 0; i < batch.size(); ++i) a[i] = b[i] != 1 && one_in(3) ? 1 : a[i];
  a.insert(a.end(), {m, k});
  b.insert(b.end(), {k, n});
  c.insert(c.end(), {m, n});
  const Order order = row_major(int(c.size()));
  const auto attr = random_attributes(c, order);
  if (one_in(3)) want_some_rows(attr.get(), c);
  Shape per_column(c.size(), 1);
  per_column.back() = n;
  const Desc src = random_layout(a), weights = one_in(2) ? any_layout(b) : random_layout(b);
  const Desc bias = any_layout(per_column),
             dst = one_in(3) ? with_gaps(c, ps_f32, order) : any_layout(c);
  ps_matmul_desc_t op;
  OK(ps_matmul_desc_init(&op, &src, &weights, one_in(3) ? nullptr : &bias, &dst));
  compare(&op, with_flags(), attr.get());
}

const std::vector<ps_ggml_type_t> kGgmlTypes = {ps_ggml_q4_0, ps_ggml_q4_1, ps_ggml_q5_0,
                                                ps_ggml_q5_1, ps_ggml_q8_0, ps_ggml_q4_k,
                                                ps_ggml_q5_k, ps_ggml_q6_k};

// The words of [words, n] in order. The extreme codes are those that could overflow 16 bits.
std::function<double()> random_words(const WeightBlocks& format, int n, bool is_extreme) {
  // Q8_0's codes are signed, and the others' are not.
  const uint32_t extreme = (one_in(2) ? 0 : ~0u) ^ (format.ggml_type == ps_ggml_q8_0) * 0x80808080;
  return [=, position = int64_t{}]() mutable -> int32_t {
    const int64_t word = position++ / n / (1 + format.gated) % format.words;
    // Equal terms would all round the same way in a long sum, so their scales keep them exact.
    const auto factor = [=](int divisor) {
      return (is_extreme ? float(pick(-8, 8)) / 8 : pick_real(-1, 1)) / float(divisor);
    };
    if (!format.ggml_type && word <= format.has_offsets)
      return std::bit_cast<int32_t>(factor(word ? 8 : 1 << format.bits));
    if (format.ggml_type && word == (format.ggml_type == ps_ggml_q6_k ? 52 : 0)) {
      // Those of the K types are often denormal.
      const int divisor = (format.size == 256 ? 64 : 1) << format.bits;
      return int32_t(uint32_t{Float16(factor(divisor)).bits} << 16 | Float16(factor(divisor)).bits);
    }
    if (is_extreme) return int32_t(extreme);
    return pick(-32768, 32767) * 65536 + pick(0, 65535);
  };
}

// Blocks of a `size` of 0 are of a type of GGUF.
void compare_block_matmul(const Shape& batch, int m, int blocks, int size, int n) {
  const ps_weight_blocks_t plain{pick<int>({2, 4, 8}), size, one_in(2), one_in(2)};
  WeightBlocks format = size ? blocks_of(plain) : blocks_of(pick(kGgmlTypes));
  format.gated = !size && one_in(3);
  const int64_t words = format.words * (1 + format.gated);
  size = format.size;
  Shape a = batch, b(batch.size(), 1), c = batch, per_column = b;
  a.insert(a.end(), {m, blocks * size});
  b.insert(b.end(), {blocks * words, n});
  c.insert(c.end(), {m, n});
  per_column.insert(per_column.end(), {1, n});
  const Order order = row_major(int(c.size()));
  const auto attr = random_attributes(c, order);
  if (one_in(3)) want_some_rows(attr.get(), c);
  const Desc src = one_in(2) ? any_layout(a) : random_layout(a), bias = any_layout(per_column),
             weights = one_in(4) ? row_major_desc(b, ps_s32) : named_desc(b, ps_s32, ps_any),
             dst = one_in(3) ? with_gaps(c, ps_f32, order) : any_layout(c);
  ps_block_matmul_desc_t op;
  const Desc* maybe_bias = format.gated || one_in(3) ? nullptr : &bias;
  OK(format.ggml_type ? ps_ggml_matmul_desc_init(&op, &src, &weights, maybe_bias, &dst,
                                                 format.ggml_type, format.gated)
                      : ps_block_matmul_desc_init(&op, &src, &weights, maybe_bias, &dst, &plain));
  Comparison how = with_flags();
  const bool is_extreme = one_in(4);
  how.values[PS_ARG_WEIGHTS] = random_words(format, n, is_extreme);
  if (is_extreme) how.values[PS_ARG_SRC] = [] { return one_in(8) ? -1 : 1; };
  compare(&op, how, attr.get());
}

}  // namespace

TEST(block_matmul, 120) {
  compare_block_matmul(Shape(pick(0, 1), 2), one_in(3) ? 1 : pick_size(22), pick(1, 3),
                       16 * pick(1, 4), pick_size(one_in(3) ? 140 : 40));
}

TEST(ggml_matmul, 60) {
  const bool is_tall = one_in(5);
  compare_block_matmul(Shape(pick(0, 1), 2), is_tall ? pick(30, 40) : pick_size(9), pick(1, 2), 0,
                       pick_size(is_tall ? 9 : 40));
}

TEST(embedding, 40) {
  const ps_ggml_type_t type = one_in(3) ? ps_ggml_none : pick(kGgmlTypes);
  const WeightBlocks format = type ? blocks_of(type) : WeightBlocks{};
  const int count = pick(1, 3), n = pick(1, 40), m = pick_size(5);
  const Desc indices = row_major_desc({m}, one_in(2) ? ps_s32 : ps_s64),
             weights = dense_desc({count * (type ? format.words : 7), n},
                                  type ? ps_s32 : pick<ps_data_type_t>({ps_f32, ps_bf16, ps_f16}),
                                  {1, 0}, one_in(2) ? Block{1, 16} : Block{}),
             dst = any_layout({m, count * (type ? format.size : 7)});
  ps_embedding_desc_t op;
  OK(ps_embedding_desc_init(&op, &indices, &weights, &dst, type));
  Comparison how;
  how.values[PS_ARG_SRC] = [=] { return pick(-n, n - 1); };
  if (type) how.values[PS_ARG_WEIGHTS] = random_words(format, n, false);
  compare(&op, how);
}

TEST(block_matmul_of_several_blocks, 4) {
  compare_block_matmul({}, pick(17, 20), pick(100, 110), 32, pick(1, 3));
  // Errors are measured against the largest result, and a lone long sum may cancel to nearly 0.
  compare_block_matmul({}, 1, pick(1000, 1100), 32, pick(5, 7));
  compare_block_matmul({}, pick(17, 20), 1, 4096, 2);
  compare_block_matmul({}, 1, pick(700, 800), 0, 6);
}

TEST(block_matmul_refuses_what_does_not_fit, 1) {
  const Desc src = any_layout({1, 32}), weights = named_desc({5, 3}, ps_s32, ps_any),
             dst = any_layout({1, 3});
  ps_block_matmul_desc_t op;
  const auto init = [&](ps_weight_blocks_t format) {
    return ps_block_matmul_desc_init(&op, &src, &weights, nullptr, &dst, &format);
  };
  OK(init({4, 32, 0, 0}));
  for (const ps_weight_blocks_t& format : std::vector<ps_weight_blocks_t>{
           {4, 32, 1, 0}, {3, 32, 0, 0}, {4, 0, 0, 0}, {8, 8, 0, 0}, {2, 64, 0, 0}}) {
    FAILS(init(format), ps_invalid_arguments);
  }
}

TEST(ggml_primitives_refuse_what_does_not_fit, 1) {
  const Desc src = any_layout({1, 64}), dst = any_layout({1, 3}), bias = any_layout({1, 3}),
             one = named_desc({9, 3}, ps_s32, ps_any), two = named_desc({18, 3}, ps_s32, ps_any),
             indices = row_major_desc({1}, ps_s32);
  ps_block_matmul_desc_t op;
  OK(ps_ggml_matmul_desc_init(&op, &src, &one, &bias, &dst, ps_ggml_q4_0, 0));
  OK(ps_ggml_matmul_desc_init(&op, &src, &two, nullptr, &dst, ps_ggml_q4_0, 1));
  FAILS(ps_ggml_matmul_desc_init(&op, &src, &one, nullptr, &dst, ps_ggml_q4_0, 1),
        ps_invalid_arguments);
  FAILS(ps_ggml_matmul_desc_init(&op, &src, &two, &bias, &dst, ps_ggml_q4_0, 1),
        ps_invalid_arguments);
  ps_embedding_desc_t embedding;
  OK(ps_embedding_desc_init(&embedding, &indices, &one, &src, ps_ggml_q4_0));
  for (const ps_ggml_type_t type : {ps_ggml_none, ps_ggml_q8_0, ps_ggml_q4_k, ps_ggml_type_t(10)}) {
    FAILS(ps_ggml_matmul_desc_init(&op, &src, &one, nullptr, &dst, type, 0), ps_invalid_arguments);
    FAILS(ps_embedding_desc_init(&embedding, &indices, &one, &src, type), ps_invalid_arguments);
  }
}

TEST(matmul, 100) {
  Shape batch(pick(0, 2));
  for (int64_t& size : batch) size = pick(1, 3);
  compare_matmul(batch, pick_size(20), pick_size(30), pick_size(70));
}

TEST(matmul_of_doubles_and_long_integers, 30) {
  const auto type = pick<ps_data_type_t>({ps_f64, ps_s64, ps_u64});
  const int batch = pick(1, 3), m = pick_size(9), k = pick_size(20), n = pick_size(20);
  const Desc a = random_layout({batch, m, k}, type),
             b = with_gaps({one_in(2) ? 1 : batch, k, n}, type, row_major(3)),
             c = row_major_desc({batch, m, n}, type);
  ps_matmul_desc_t op;
  OK(ps_matmul_desc_init(&op, &a, &b, nullptr, &c));
  const auto large = [] { return std::ldexp(pick_real(-1, 1), pick(0, 62)); };
  compare(&op, {0, type == ps_f64 ? 1e-15 : 0, {{PS_ARG_SRC, large}}});
}

TEST(matmul_of_several_blocks, 2) {
  compare_matmul({}, pick(1, 8), pick(6200, 7000), pick(20, 40));
  compare_matmul({}, pick(300, 600), pick(1, 20), pick(20, 50));
}

TEST(attention, 60) {
  const int n = pick(1, 2), h = pick(1, 3), head_size = pick(1, 20), width = pick(1, 36);
  const int queries = one_in(12) ? 200 : pick_size(20), keys = pick_size(40);
  const auto heads = [&](int rows, int cols) {
    return with_gaps({n, h, rows, cols}, ps_f32, one_in(2) ? Order{0, 2, 1, 3} : row_major(4));
  };
  const Desc q = heads(queries, head_size), k = heads(keys, head_size), v = heads(keys, width),
             dst = heads(queries, width);
  Shape mask_shape = with_some_ones({n, h, queries, keys});
  mask_shape[3] = keys;
  const Desc mask = row_major_desc(mask_shape), live = row_major_desc({n, 1, 1, keys}, ps_boolean);
  ps_attention_desc_t op;
  OK(ps_attention_desc_init(&op, one_in(2) ? ps_softmax_accurate : ps_softmax_nan_as_zero, &q, &k,
                            &v, one_in(3) ? nullptr : &mask, one_in(2) ? nullptr : &live, &dst,
                            0.3f));
  ps_primitive_attr attr;
  if (one_in(2)) want_some_rows(&attr, {n, 1, queries, 1});
  Comparison how = with_flags();
  how.values[PS_ARG_MASK] = [] {
    return one_in(3) ? pick<float>({-INFINITY, -1e35f}) : pick_real(-2, 2);
  };
  if (present(op.mask_desc) && one_in(2)) op.mask_threshold = -1e30f;
  how.values[PS_ARG_KEYS] = [=] { return one_in(4 * keys * head_size) ? NAN : pick_real(-2, 2); };
  compare(&op, how, &attr);
}

// Long ones span several blocks of keys, and several tasks.
TEST(attention_in_windows_and_packed, 80) {
  const bool is_packed = one_in(2), is_long = one_in(6);
  const int n = is_packed || is_long ? 1 : 2, groups = is_long ? 1 : pick(1, 2),
            h = groups * pick(1, 2);
  const int size = pick(1, is_long ? 3 : 20), width = pick(1, is_long ? 3 : 36);
  const int keys = is_long ? pick(250, 600) : pick_size(70);
  const int queries = is_packed ? keys : pick(1, is_long ? 100 : 70);
  const auto heads = [&](int count, int rows, int cols) {
    return with_gaps({n, count, rows, cols}, ps_f32, {0, 2, 1, 3});
  };
  const Desc q = heads(h, queries, size), k = heads(groups, keys, size),
             v = heads(groups, keys, width), dst = heads(h, queries, width);
  const Desc mask = row_major_desc({1, 1, queries, keys}),
             live = row_major_desc({n, 1, 1, keys}, ps_boolean);
  ps_attention_desc_t op;
  OK(ps_attention_desc_init(&op, one_in(2) ? ps_softmax_accurate : ps_softmax_nan_as_zero, &q, &k,
                            &v, one_in(3) ? &mask : nullptr, one_in(4) ? &live : nullptr, &dst, 2));
  for (int* side : {&op.window_left, &op.window_right})
    *side = pick<int>({-1, -1, 0, pick(0, keys)});
  const int sequences = pick(0, is_long ? 1 : 5);
  if (is_packed) op.lengths_desc = row_major_desc({sequences}, ps_s32);
  if (!present(op.mask_desc) && one_in(2))
    op.relative_bias_desc = row_major_desc({1, h, 1, 2 * pick(0, 40) + 1});
  Comparison how = with_flags();
  how.expected = "gemm";
  how.values[PS_ARG_LENGTHS] = [=] { return pick(0, keys / sequences); };
  how.values[PS_ARG_MASK] = [hidden = false, odds = pick(2, 400)]() mutable {
    return (hidden ^= one_in(odds)) ? -INFINITY : pick_real(-2, 2);
  };
  how.values[PS_ARG_QUERIES] = [=] { return one_in(8 * queries * size) ? NAN : pick_real(-2, 2); };
  compare(&op, how);
}

TEST(inner_product, 40) {
  Shape sample(pick<int>({1, 3, 4}));
  for (int64_t& size : sample) size = pick(1, sample.size() == 1 ? 60 : 4);
  Shape in = {pick_size(14)}, filters = {pick(1, 50)};
  const Shape out = {in[0], filters[0]};
  for (int64_t size : sample) in.push_back(filters.emplace_back(size));
  const Order order = one_in(2) ? channels_last(int(in.size())) : row_major(int(in.size()));
  const Desc src = dense_desc(in, ps_f32, order), bias = any_layout({out[1]}),
             dst = any_layout(out);
  const Desc weights = one_in(2) ? any_layout(filters) : dense_desc(filters, ps_f32, order);
  ps_inner_product_desc_t op;
  OK(ps_inner_product_forward_desc_init(&op, ps_forward_inference, &src, &weights,
                                        one_in(3) ? nullptr : &bias, &dst));
  compare(&op, kSums, random_attributes(out, {0, 1}).get());
}

TEST(inner_product_backward, 60) {
  Shape in = {pick_size(one_in(5) ? 600 : 14)}, filters = {one_in(8) ? 1 : pick(1, 50)};
  const Shape out = {one_in(8) ? in[0] = 1 : in[0], filters[0]};
  for (int rank = pick<int>({1, 3}), axis = 0; axis < rank; ++axis)
    in.push_back(filters.emplace_back(pick(1, rank == 1 ? 60 : 4)));
  const Order order = one_in(2) ? channels_last(int(in.size())) : row_major(int(in.size()));
  const Desc src = dense_desc(in, ps_f32, order), bias = any_layout({out[1]}),
             dst = any_layout(out);
  const Desc weights = one_in(2) ? any_layout(filters) : dense_desc(filters, ps_f32, order);
  ps_inner_product_desc_t op;
  OK(one_in(2) ? ps_inner_product_backward_data_desc_init(&op, &src, &weights, &dst)
               : ps_inner_product_backward_weights_desc_init(&op, &src, &weights,
                                                             one_in(3) ? nullptr : &bias, &dst));
  compare(&op, kSums);
}

TEST(sgemm_follows_the_definition, 300) {
  // One dimension may span several blocks, and any may be a vector's.
  const auto dimension = [](bool is_long, int longest) {
    return is_long ? pick(41, longest) : one_in(5) ? 1 : pick_size(40);
  };
  const int long_one = pick(0, 5);
  const int m = dimension(long_one == 0, 700), n = dimension(long_one == 1, 700),
            k = dimension(long_one == 2, 5000);
  const char ta = pick<char>({'N', 'n', 'T', 't'}), tb = pick<char>({'N', 'T'});
  const bool a_transposed = std::toupper(ta) == 'T', b_transposed = tb == 'T';
  const int lda = std::max(1, a_transposed ? k : m) + pick(0, 2),
            ldb = std::max(1, b_transposed ? n : k) + pick(0, 2);
  const int ldc = std::max(1, m) + pick(0, 2);
  const float alpha = pick<float>({0, 1, -0.5f}), beta = pick<float>({0, 1, 2});
  // Small integers make every sum exact. What must not be read is NaN.
  const auto filled = [](int size, bool is_read) {
    std::vector<float> values(size + 1);
    for (float& value : values) value = is_read ? float(pick(-8, 8)) : NAN;
    return values;
  };
  const auto a = filled(lda * (a_transposed ? m : k), alpha != 0),
             b = filled(ldb * (b_transposed ? k : n), alpha != 0);
  const auto old = filled(ldc * n, beta != 0);
  auto c = old;
  OK(ps_sgemm(&ta, &tb, &m, &n, &k, &alpha, a.data(), &lda, b.data(), &ldb, &beta, c.data(), &ldc));
  for (int j = 0; j < n; ++j) {
    for (int i = 0; i < m; ++i) {
      float expected = beta == 0 ? 0 : beta * old[i + j * ldc];
      for (int p = 0; p < k && alpha != 0; ++p) {
        expected += alpha * a[a_transposed ? p + i * lda : i + p * lda] *
                    b[b_transposed ? j + p * ldb : p + j * ldb];
      }
      CHECK(c[i + j * ldc] == expected);
    }
    CHECK(std::memcmp(&c[m + j * ldc], &old[m + j * ldc], (ldc - m) * sizeof(float)) == 0);
  }
}

TEST(sgemm_refuses_bad_arguments, 1) {
  const int two = 2, one = 1, negative = -1;
  float x[4] = {};
  FAILS(ps_sgemm("X", "N", &two, &two, &two, x, x, &two, x, &two, x, x, &two),
        ps_invalid_arguments);
  FAILS(ps_sgemm("N", "N", &two, &two, &two, x, x, &one, x, &two, x, x, &two),
        ps_invalid_arguments);
  FAILS(ps_sgemm("N", "N", &negative, &two, &two, x, x, &two, x, &two, x, x, &two),
        ps_invalid_arguments);
  FAILS(ps_sgemm("N", "N", &two, &two, &two, x, x, &two, x, &two, x, nullptr, &two),
        ps_invalid_arguments);
}
