#include "gemm/matmul.h"

#include "gemm/epilogue.h"
#include "gemm/gemm.h"
#include "kernels/gemm.h"
#include "platform/scratch.h"
#include "tensor/loop_nest.h"

namespace primserve {
namespace {

// Dequantising weights in registers slows every row tile. From this many on, it is quicker to store
// them once as f32.
constexpr int kRowTilesToUnpack = 3;

// Covers the flagged rows with tiles of at most `mr`.
std::span<const Range> live_tiles(const uint8_t* flags, int64_t step, int64_t rows, int mr,
                                  Range* storage) {
  Range* next = storage;
  for (int64_t begin = 0; begin < rows; ++begin) {
    if (!flags[begin * step]) continue;
    // A gap of a few rows is cheaper to compute than to go around.
    int64_t last = begin;
    for (int64_t row = begin; row < rows && row - last <= std::min(mr, kMaxMr); ++row) {
      if (flags[row * step]) last = row;
    }
    const int64_t length = last + 1 - begin, count = ceil_div(length, mr);
    for (int64_t i = 0; i < count; ++i) {
      const Range part = split(length, count, i);
      *next++ = {begin + part.begin, begin + part.end};
    }
    begin = last;
  }
  return std::span(storage, next);
}

Desc leading_axes(Desc desc) {
  desc.ndims -= 2;
  return desc;
}

}  // namespace

Order matmul_order(int rank) {
  Order order = row_major(rank);
  std::swap(order[rank - 2], order[rank - 1]);
  return order;
}

Runner plan_matmul(Request& request, const Kernels& kernels, const WeightKind& kind,
                   const ps_matmul_desc_t& op, int64_t k_run) {
  const GemmKernel kernel = kind.kernel_in(kernels);
  const Desc &dst = op.dst_desc, &weights = op.weights_desc;
  const int cols = dst.ndims - 1, rows = cols - 1;
  const auto epilogue =
      EpiloguePlan::make(request.attr, op.src_desc, op.bias_desc, dst, cols, true);
  if (!epilogue) return {};
  const auto a = kind.prepare_a(kind, request, kernels, op.src_desc, k_run);
  const auto b = stage(request, kernels, PS_ARG_WEIGHTS, weights,
                       kind.pack_b(weights, matmul_order(dst.ndims), cols, kernel.nr));
  if (!a || !b) return {};

  const int64_t a_size = size_of(a->desc.data_type), b_size = size_of(kind.type);
  GemmShape shape{
      element_count(dst, 0, rows),
      dst.dims[rows],
      dst.dims[cols],
      1,
      ceil_div((kind.blocks.size ? op.src_desc.dims[cols] : weights.dims[rows]), kernel.kr),
      epilogue->needs_whole_k() || kind.blocks.gated,
      stride(b->desc, cols) * b_size};
  int64_t lda = stride(a->desc, rows);
  // With one set of weights, the batch is one tall GEMM.
  if (const auto merged = row_stride(a->desc, dst, cols);
      merged && element_count(weights, 0, rows) == 1) {
    shape.m *= std::exchange(shape.batch, 1);
    lda = *merged;
  }
  const LoopNest batches = LoopNest::over({leading_axes(row_major_desc(primserve::shape(dst))),
                                           leading_axes(a->desc), leading_axes(b->desc)});
  const Desc& live = request.attr.live_rows;
  const auto live_stride =
      present(live) && shape.batch == 1 ? row_stride(live, dst, cols) : std::nullopt;
  const int64_t live_scratch = request.reserve_scratch<Range>(live_stride ? shape.m : 0);
  const auto unpacks = [=](int64_t row_tiles) {
    return kernel.blocks.size && !kernel.blocks.source_block && row_tiles >= kRowTilesToUnpack;
  };
  const bool may_unpack = unpacks(ceil_div(shape.m, kernel.mr));
  const PerThread<> unpacked(
      request, may_unpack ? Unpacking::scratch_size(kernels, op.src_desc.dims[cols]) : 0);

  return [=, &kernels, threads = request.threads](const Args& args) {
    GemmShape wanted = shape;
    if (live_stride) {
      wanted.row_tiles = live_tiles(args.get<uint8_t>(PS_ARG_LIVE_ROWS), *live_stride, shape.m,
                                    kernel.mr, args.scratch<Range>(live_scratch));
    }
    const auto scratch = [&](int thread) { return unpacked.of(args, thread); };
    const Unpacking unpacking{kernels, scratch};
    if (may_unpack && (!wanted.row_tiles || unpacks(std::ssize(*wanted.row_tiles))))
      wanted.unpacking = &unpacking;
    const void *a_data = a->read(args), *b_data = b->read(args);
    const Epilogue bound = epilogue->bind(args);
    const Output c = epilogue->output(args, bound);
    gemm(kernel, threads, wanted, [&](int64_t batch) {
      const Offsets at = batches.at(batch);
      return GemmOperands{plus_bytes(a_data, at[1] * a_size), lda * a_size,
                          plus_bytes(b_data, at[2] * b_size), from(c, batch * shape.m, 0),
                          a->k_groups()};
    });
  };
}

}  // namespace primserve
