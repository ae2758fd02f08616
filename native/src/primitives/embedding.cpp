// Columns of a matmul's weights, so that a decoder's embeddings and its head are one copy.
#include "gemm/block_formats.h"
#include "platform/scratch.h"
#include "primitives/indices.h"
#include "primitives/reference.h"
#include "tensor/layout.h"

namespace primserve {
namespace {

using Op = ps_embedding_desc_t;

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  const Desc &indices = op.indices_desc, &weights = op.weights_desc, &dst = op.dst_desc;
  check_indices(indices);
  check(weights, "weights");
  check(dst, "dst");
  const ps_data_type_t type = weights.data_type;
  require(all_f32({&dst}) &&
              (op.ggml_type ? type == ps_s32 : type == ps_f32 || type == ps_bf16 || type == ps_f16),
          "weights ", weights, " of type ", int(op.ggml_type), " of GGUF do not give dst ", dst);
  const int64_t size = op.ggml_type ? blocks_of(op.ggml_type).size : 1,
                words = op.ggml_type ? blocks_of(op.ggml_type).words : 1;
  require(indices.ndims == 1 && weights.ndims == 2 && weights.dims[0] % words == 0 &&
              shape(dst) == Shape{indices.dims[0], weights.dims[0] / words * size},
          "weights ", weights, " and indices ", indices, " do not give dst ", dst);
}

std::vector<Argument> arguments(const Request& request) {
  const Op& op = request.op<Op>();
  return {{PS_ARG_SRC, op.indices_desc},
          {PS_ARG_WEIGHTS, op.weights_desc},
          {PS_ARG_DST, op.dst_desc, true}};
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  return join("undef,fwei:", format_name(op.weights_desc), " fdst:", format_name(op.dst_desc),
              ",ggml:", int(op.ggml_type), ",", shape_text(op.weights_desc), ":",
              shape_text(op.dst_desc));
}

// Checks the indices, and calls body(row of dst, column of the weights, thread) for each.
template <class Body>
void for_each_column(const Op& op, int threads, const Args& args, const Body& body) {
  const Tensor indices(args, PS_ARG_SRC, op.indices_desc);
  const int64_t count = op.indices_desc.dims[0], size = op.weights_desc.dims[1];
  for (int64_t row = 0; row < count; ++row) check_index(indices.at<int64_t>({row}), size);
  parallel_ranges(threads, count, op.dst_desc.dims[1], [&](Range rows, int thread) {
    for (int64_t row = rows.begin; row < rows.end; ++row)
      body(row, row_of(indices.at<int64_t>({row}), size), thread);
  });
}

template <class T>
void widen(const T* column, int64_t step, int64_t count, float* dst) {
  for (int64_t k = 0; k < count; ++k) dst[k] = float(column[k * step]);
}

Runner strided(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  resolve_row_major({&op.indices_desc, &op.weights_desc, &op.dst_desc});
  if (!is_contiguous(op.dst_desc, 1) || !blocks_along(op.weights_desc, 0).empty()) return {};
  const WeightBlocks blocks = op.ggml_type ? blocks_of(op.ggml_type) : WeightBlocks{};
  const PerThread<uint32_t> gathered(request, op.ggml_type ? op.weights_desc.dims[0] : 0);
  return [=, threads = request.threads](const Args& args) {
    const Desc& weights = op.weights_desc;
    const int64_t depth = weights.dims[0], step = stride(weights, 0);
    for_each_column(op, threads, args, [&](int64_t row, int64_t column, int thread) {
      float* dst = args.get(PS_ARG_DST) + offset_of(op.dst_desc, {row, 0});
      const auto first = [&]<class T>(T) {
        return args.get<T>(PS_ARG_WEIGHTS) + offset_of(weights, {0, column});
      };
      if (weights.data_type == ps_f32) return widen(first(float{}), step, depth, dst);
      if (weights.data_type == ps_f16) return widen(first(Float16{}), step, depth, dst);
      if (weights.data_type == ps_bf16) return widen(first(BFloat16{}), step, depth, dst);
      // Each word is in another cache line, and a loop that only copies has many misses in flight.
      uint32_t *words = gathered.of(args, thread), *source = first(uint32_t{});
      for (int64_t i = 0; i < depth; ++i) words[i] = source[i * step];
      for (int64_t i = 0; i < depth; i += blocks.words, dst += blocks.size)
        dequantize_block(blocks, words + i, dst);
    });
  };
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  resolve_row_major({&op.indices_desc, &op.weights_desc, &op.dst_desc});
  return [op, threads = request.threads](const Args& args) {
    const Tensor weights(args, PS_ARG_WEIGHTS, op.weights_desc), dst(args, PS_ARG_DST, op.dst_desc);
    for_each_column(op, threads, args, [&](int64_t row, int64_t column, int) {
      const int64_t length = op.dst_desc.dims[1];
      if (!op.ggml_type) {
        for (int64_t k = 0; k < length; ++k) dst.set({row, k}, weights.at({k, column}));
        return;
      }
      const WeightBlocks blocks = blocks_of(op.ggml_type);
      std::vector<uint32_t> words(blocks.words);
      std::vector<float> values(blocks.size);
      for (int64_t k = 0, next = 0; k < length;) {
        for (uint32_t& word : words) word = uint32_t(weights.at<int64_t>({next++, column}));
        dequantize_block(blocks, words.data(), values.data());
        for (float value : values) dst.set({row, k++}, value);
      }
    });
  };
}

const Registration kFamily({
    .kind = ps_embedding,
    .op_query = ps_query_embedding_d,
    .op_size = sizeof(Op),
    .data_types = {ps_f32, ps_bf16, ps_f16, ps_s32, ps_s64},
    .check = check_op,
    .arguments = arguments,
    .describe = describe,
    .implementations = {{"columns", strided}},
    .reference = reference,
});

}  // namespace
}  // namespace primserve
