// Matmul with weights that are quantised by blocks along K.
#include <span>

#include "gemm/block_formats.h"
#include "gemm/matmul.h"
#include "kernels/gemm.h"
#include "primitives/reference.h"
#include "primitives/weighted.h"

namespace primserve {
namespace {

using Op = ps_block_matmul_desc_t;

WeightBlocks format_of(const Op& op) {
  WeightBlocks blocks = op.ggml_type ? blocks_of(op.ggml_type) : blocks_of(op.blocks);
  blocks.gated = op.gated;
  require(!op.gated || (blocks.source_block && !present(op.bias_desc)),
          "a gated matmul takes an int8 source, and no bias");
  return blocks;
}

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  const Desc &a = op.src_desc, &b = op.weights_desc, &c = op.dst_desc;
  check_tensors<Op>(request);
  const WeightBlocks blocks = format_of(op);
  const int size = blocks.size;
  require(all_f32({&a, &op.bias_desc, &c}) && b.data_type == ps_s32,
          "expected s32 words as weights, and f32 otherwise");
  const int cols = c.ndims - 1, rows = cols - 1;
  require(c.ndims >= 2 && a.ndims == c.ndims && b.ndims == c.ndims &&
              std::equal(a.dims, a.dims + cols, c.dims) && element_count(b, 0, rows) == 1 &&
              a.dims[cols] > 0 && a.dims[cols] % size == 0 && b.dims[cols] == c.dims[cols] &&
              b.dims[rows] == int64_t{a.dims[cols]} / size * words_per_group(blocks),
          "src ", a, " times weights ", b, " in blocks of ", size, " does not give dst ", c);
  require(!present(op.bias_desc) || broadcasts_to(op.bias_desc, c), "bias ", op.bias_desc,
          " does not broadcast to dst ", c);
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  const WeightBlocks blocks = format_of(op);
  return join("undef,", describe_formats(op), ",bits:", blocks.bits, " block:", blocks.size,
              blocks.gated ? " gated" : "", blocks.source_block ? " src:s8," : ",",
              shape_text(op.src_desc), ":", shape_text(op.dst_desc));
}

template <bool kIsInt8>
Runner vectorised(Request& request, const Kernels& kernels) {
  Op& op = request.op<Op>();
  const WeightBlocks blocks = format_of(op);
  if (bool(blocks.source_block) != kIsInt8) return {};
  resolve_row_major({&op.src_desc, &op.bias_desc, &op.dst_desc});
  const WeightKind kind = WeightKind::of(blocks);
  const int cols = op.dst_desc.ndims - 1;
  resolve_packed(kind, kernels, op.weights_desc, matmul_order(cols + 1), cols);
  return plan_matmul(request, kernels, kind,
                     {ps_matmul, op.src_desc, op.weights_desc, op.bias_desc, op.dst_desc, ps_f32},
                     blocks.size);
}

void round_to_int8(std::span<float> block) {
  float peak = 0;
  for (float x : block) peak = std::max(peak, std::abs(x));
  for (float& x : block) x = peak > 0 ? std::nearbyint(x * (127 / peak)) * (peak / 127) : x;
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  resolve_row_major({&op.src_desc, &op.weights_desc, &op.bias_desc, &op.dst_desc});
  return [op, attr = request.attr, threads = request.threads](const Args& args) {
    const Tensor a(args, PS_ARG_SRC, op.src_desc), b(args, PS_ARG_WEIGHTS, op.weights_desc);
    const int cols = op.dst_desc.ndims - 1, rows = cols - 1;
    const WeightBlocks blocks = format_of(op);
    write_results(args, attr, threads, op.dst_desc, [&](const Index& out) {
      Index left = out, right = out;
      left[cols] = 0;
      const int matrices = 1 + blocks.gated;
      std::vector<float> values(blocks.size), weights(blocks.size);
      std::vector<uint32_t> words(blocks.words);
      double sums[2] = {present(op.bias_desc) ? Tensor(args, PS_ARG_BIAS, op.bias_desc).at(out)
                                              : 0};
      for (int64_t first = 0; left[cols] < op.src_desc.dims[cols]; first += blocks.words) {
        for (float& x : values) x = a.at<float>(left), ++left[cols];
        for (int k = 0; blocks.source_block && k < blocks.size; k += blocks.source_block)
          round_to_int8(std::span(values).subspan(k, blocks.source_block));
        for (int matrix = 0; matrix < matrices; ++matrix) {
          right[rows] = first * matrices + matrix;
          for (uint32_t& word : words)
            word = uint32_t(b.at<int64_t>(right)), right[rows] += matrices;
          dequantize_block(blocks, words.data(), weights.data());
          for (int k = 0; k < blocks.size; ++k) sums[matrix] += double(values[k]) * weights[k];
        }
      }
      return blocks.gated ? sums[0] / (1 + std::exp(-sums[0])) * sums[1] : sums[0];
    });
  };
}

const Registration kFamily({
    .kind = ps_block_matmul,
    .op_query = ps_query_block_matmul_d,
    .op_size = sizeof(Op),
    .reorderable = weighted_descs<Op>,
    .data_types = {ps_f32, ps_s32},
    .attributes = kScalesAndPostOps | kLiveRows,
    .check = check_op,
    .arguments = weighted_arguments<Op>,
    .describe = describe,
    .implementations = {{"gemm", vectorised<false>, kBlockGemm},
                        {"int8", vectorised<true>, kInt8BlockGemm}},
    .reference = reference,
});

}  // namespace
}  // namespace primserve
