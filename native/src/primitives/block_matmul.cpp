// Matmul with weights that are quantised by blocks along K.
#include <bit>

#include "gemm/matmul.h"
#include "kernels/gemm.h"
#include "primitives/reference.h"
#include "primitives/weighted.h"

namespace primserve {
namespace {

using Op = ps_block_matmul_desc_t;

// The dot product of such a block, with its compensation, fits 32 bits.
constexpr int kLargestInt8Block = 32768;
// The bytes of a panel of such blocks fit an int.
constexpr int kLargestBlock = 1 << 24;

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  const Desc &a = op.src_desc, &b = op.weights_desc, &c = op.dst_desc;
  const auto [bits, size, has_offsets, int8_src] = op.blocks;
  check_tensors<Op>(request);
  require(bits == 2 || bits == 4 || bits == 8, "expected codes of 2, 4 or 8 bits, got ", bits);
  require(
      size > 0 && size % kBlockUnit == 0 && size <= (int8_src ? kLargestInt8Block : kLargestBlock),
      "blocks of ", size, " weights are not supported");
  require(all_f32({&a, &op.bias_desc, &c}) && b.data_type == ps_s32,
          "expected s32 words as weights, and f32 otherwise");
  const int cols = c.ndims - 1, rows = cols - 1;
  require(c.ndims >= 2 && a.ndims == c.ndims && b.ndims == c.ndims &&
              std::equal(a.dims, a.dims + cols, c.dims) && element_count(b, 0, rows) == 1 &&
              a.dims[cols] > 0 && a.dims[cols] % size == 0 && b.dims[cols] == c.dims[cols] &&
              b.dims[rows] == a.dims[cols] / size * words_per_block(op.blocks),
          "src ", a, " times weights ", b, " in blocks of ", size, " does not give dst ", c);
  require(!present(op.bias_desc) || broadcasts_to(op.bias_desc, c), "bias ", op.bias_desc,
          " does not broadcast to dst ", c);
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  return join("undef,", describe_formats(op), ",bits:", op.blocks.bits, " block:", op.blocks.size,
              op.blocks.int8_src ? " src:s8," : ",", shape_text(op.src_desc), ":",
              shape_text(op.dst_desc));
}

template <bool kIsInt8>
Runner vectorised(Request& request, const Kernels& kernels) {
  Op& op = request.op<Op>();
  if (bool(op.blocks.int8_src) != kIsInt8) return {};
  resolve_row_major({&op.src_desc, &op.bias_desc, &op.dst_desc});
  const WeightKind kind = WeightKind::of(op.blocks);
  const int cols = op.dst_desc.ndims - 1;
  resolve_packed(kind, kernels, op.weights_desc, matmul_order(cols + 1), cols);
  return plan_matmul(request, kernels, kind,
                     {ps_matmul, op.src_desc, op.weights_desc, op.bias_desc, op.dst_desc, ps_f32},
                     op.blocks.size);
}

void round_to_int8(std::vector<float>& block) {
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
    const int bits = op.blocks.bits, size = op.blocks.size, per_word = 32 / bits;
    write_results(args, attr, threads, op.dst_desc, [&](const Index& out) {
      Index left = out, right = out;
      left[cols] = right[rows] = 0;
      const auto next_word = [&] {
        const auto word = uint32_t(b.at<int64_t>(right));
        return ++right[rows], word;
      };
      std::vector<float> block(size);
      double sum = present(op.bias_desc) ? Tensor(args, PS_ARG_BIAS, op.bias_desc).at(out) : 0;
      while (left[cols] < op.src_desc.dims[cols]) {
        for (float& x : block) x = a.at<float>(left), ++left[cols];
        if (op.blocks.int8_src) round_to_int8(block);
        const double scale = std::bit_cast<float>(next_word()),
                     offset = op.blocks.has_offsets ? std::bit_cast<float>(next_word()) : 0;
        for (int k = 0; k < size; k += per_word) {
          const uint32_t word = next_word();
          for (int i = 0; i < per_word; ++i) {
            const int code = word >> (i % 4 * 8 + i / 4 * bits) & ((1 << bits) - 1);
            sum += block[k + i] * ((code - (1 << (bits - 1))) * scale + offset);
          }
        }
      }
      return sum;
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
