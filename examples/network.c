/* Convolution, ReLU and max pooling in blocked layouts, with reorders at the edges.
 * The program checks the result against plain loops. */
#include <math.h>
#include <primserve.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(call)                                        \
  do {                                                     \
    if ((call) != ps_success) {                            \
      fprintf(stderr, "%s: %s\n", #call, ps_last_error()); \
      exit(1);                                             \
    }                                                      \
  } while (0)

/* Neither 3 nor 12 channels fill their blocks of 8, so the blocked tensors are padded. */
enum { N = 2, C = 3, O = 12, SIDE = 10, K = 3, MIDDLE = SIDE - K + 1, POOLED = MIDDLE / 2 };

static float image[N][C][SIDE][SIDE], weights[O][C][K][K], bias[O], result[N][O][POOLED][POOLED];

static ps_engine_t engine;
static ps_primitive_t memories[8], steps[8];
static void *buffers[8];
static size_t memory_count, step_count;

static ps_memory_desc_t tensor(int a, int b, int side, ps_memory_format_t format) {
  const ps_dims_t dims = {a, b, side, side};
  ps_memory_desc_t desc;
  CHECK(ps_memory_desc_init(&desc, format == ps_x ? 1 : 4, dims, ps_f32, format));
  return desc;
}

/* On the caller's data, or with NULL on a new buffer. */
static ps_primitive_t memory(ps_memory_desc_t desc, void *data) {
  ps_primitive_desc_t pd;
  CHECK(ps_memory_primitive_desc_create(&pd, &desc, engine));
  if (!data) data = buffers[memory_count] = malloc(ps_memory_primitive_desc_get_size(pd));
  CHECK(ps_primitive_create(&memories[memory_count], pd, NULL, NULL));
  CHECK(ps_memory_set_data_handle(memories[memory_count], data));
  CHECK(ps_primitive_desc_destroy(pd));
  return memories[memory_count++];
}

static ps_memory_desc_t chosen(const_ps_primitive_desc_t pd, ps_query_t what) {
  return *ps_primitive_desc_query_memory_d(ps_primitive_desc_query_pd(pd, what, 0));
}

static ps_primitive_t add_step(ps_primitive_desc_t pd, const ps_primitive_at_t *inputs,
                               ps_primitive_t output) {
  const_ps_primitive_t outputs[] = {output};
  CHECK(ps_primitive_create(&steps[step_count++], pd, inputs, outputs));
  CHECK(ps_primitive_desc_destroy(pd));
  return output;
}

static ps_primitive_t reorder(ps_primitive_t from, ps_primitive_t to) {
  const ps_primitive_at_t input = ps_primitive_at(from, 0);
  const_ps_primitive_desc_t from_pd, to_pd;
  ps_primitive_desc_t pd;
  CHECK(ps_primitive_get_primitive_desc(from, &from_pd));
  CHECK(ps_primitive_get_primitive_desc(to, &to_pd));
  CHECK(ps_reorder_primitive_desc_create(&pd, from_pd, to_pd));
  return add_step(pd, &input, to);
}

static void build(void) {
  const ps_dims_t zeros = {0, 0}, ones = {1, 1}, twos = {2, 2};
  const ps_memory_desc_t src = tensor(N, C, SIDE, ps_nChw8c), any_weights = tensor(O, C, K, ps_any),
                         biases = tensor(O, 1, 1, ps_x), middle = tensor(N, O, MIDDLE, ps_nChw8c),
                         any_dst = tensor(N, O, POOLED, ps_any);
  ps_convolution_desc_t convolution;
  ps_eltwise_desc_t relu;
  ps_pooling_desc_t pooling;
  ps_primitive_desc_t pd;
  ps_primitive_at_t inputs[3] = {{NULL, 0}};
  ps_primitive_t features, pooled;

  /* The convolution chooses the layout of its weights, and a reorder packs them. */
  CHECK(ps_convolution_forward_desc_init(&convolution, ps_forward_inference, ps_convolution_direct,
                                         &src, &any_weights, &biases, &middle, ones, zeros, zeros,
                                         ps_padding_zero));
  CHECK(ps_primitive_desc_create(&pd, &convolution, engine, NULL));
  inputs[0].primitive = reorder(memory(tensor(N, C, SIDE, ps_nchw), image), memory(src, NULL));
  inputs[1].primitive = reorder(memory(tensor(O, C, K, ps_oihw), weights),
                                memory(chosen(pd, ps_query_weights_pd), NULL));
  inputs[2].primitive = memory(biases, bias);
  features = add_step(pd, inputs, memory(middle, NULL));

  /* In place. An input may name the step that writes it. */
  CHECK(ps_eltwise_forward_desc_init(&relu, ps_forward_inference, ps_eltwise_relu, &middle, 0, 0));
  CHECK(ps_primitive_desc_create(&pd, &relu, engine, NULL));
  inputs[0] = ps_primitive_at(steps[step_count - 1], 0);
  add_step(pd, inputs, features);

  CHECK(ps_pooling_forward_desc_init(&pooling, ps_forward_inference, ps_pooling_max, &middle,
                                     &any_dst, twos, twos, zeros, zeros, ps_padding_zero));
  CHECK(ps_primitive_desc_create(&pd, &pooling, engine, NULL));
  pooled = memory(chosen(pd, ps_query_dst_pd), NULL);
  add_step(pd, inputs, pooled);
  reorder(pooled, memory(tensor(N, O, POOLED, ps_nchw), result));
}

static double expected(int n, int o, int y, int x) {
  double largest = 0;
  for (int corner = 0; corner < 4; ++corner) {
    double sum = bias[o];
    for (int tap = 0; tap < C * K * K; ++tap) {
      const int c = tap / (K * K), i = tap / K % K, j = tap % K;
      sum += image[n][c][2 * y + corner / 2 + i][2 * x + corner % 2 + j] * weights[o][c][i][j];
    }
    largest = fmax(largest, sum);
  }
  return largest;
}

static void fill(void *data, size_t bytes) {
  for (size_t i = 0; i < bytes / sizeof(float); ++i) ((float *)data)[i] = rand() % 201 / 100.f - 1;
}

int main(void) {
  ps_stream_t stream;
  int wrong = 0;
  fill(image, sizeof image);
  fill(weights, sizeof weights);
  fill(bias, sizeof bias);

  CHECK(ps_engine_create(&engine, ps_cpu, 0));
  build();
  CHECK(ps_stream_create(&stream, ps_eager));
  CHECK(ps_stream_submit(stream, step_count, steps, NULL));
  CHECK(ps_stream_wait(stream, 1, NULL));

  for (int i = 0; i < N * O * POOLED * POOLED; ++i) {
    const int n = i / (O * POOLED * POOLED), o = i / (POOLED * POOLED) % O, y = i / POOLED % POOLED,
              x = i % POOLED;
    wrong += !(fabs(result[n][o][y][x] - expected(n, o, y, x)) < 1e-5);
  }
  printf("%d steps ran, and %d results are wrong\n", (int)step_count, wrong);

  ps_stream_destroy(stream);
  while (step_count) ps_primitive_destroy(steps[--step_count]);
  while (memory_count--) ps_primitive_destroy(memories[memory_count]), free(buffers[memory_count]);
  ps_engine_destroy(engine);
  return wrong != 0;
}
