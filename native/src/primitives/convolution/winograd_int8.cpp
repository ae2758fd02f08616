// 3x3 int8 convolution by Winograd's F(4x4, 3x3), with the same results as the direct one.
//
// A task takes some tiles and some panels of filters, and transforms both for itself. The filters
// stay in the direct layout: stored transformed, they would be eight times as large.
#include "kernels/winograd_int8.h"

#include "platform/scratch.h"
#include "platform/topology.h"
#include "primitives/convolution/convolution.h"
#include "primitives/convolution/int8_source.h"
#include "tensor/quantization.h"

namespace primserve {
namespace {

constexpr int64_t kOutputs = 4, kPlanes = 36;

// Enough tiles to repay transforming the filters, and few enough to be listed on the stack.
constexpr int64_t kMaxTiles = 64;

struct Blocks {
  int64_t tile_blocks, panel_blocks;
  double cost;  // of all that one thread does, in multiply-adds of the int8 GEMM
};

// The quickest way to cut the work into tasks. More of them repeat more transforms.
Blocks best_cut(const Kernels& kernels, const Convolution& conv, int64_t tiles, int threads) {
  // As measured, in products of 16 bits: the transform of a tile's channel, of a filter, and of a
  // tile's sums over up to 192 channels.
  constexpr double kInput = 300, kFilter = 140, kOutput = 550;
  const Int8WinogradKernels& kernel = *kernels.int8_winograd;
  const int64_t nr = kernels.int8->gemm.nr, panels = ceil_div(conv.outputs, nr);
  const int64_t groups = ceil_div(conv.inputs, 4);
  // Whole vectors of input channels are transformed.
  const double inputs = double(round_up(conv.inputs, 4 * kernels.lanes));
  int64_t most_tiles = kMaxTiles;
  while (most_tiles > 16 && kernel.scratch_size(most_tiles, groups) > l2_bytes() * 3 / 4)
    most_tiles -= 8;
  Blocks best{0, 0, INFINITY};
  for (int64_t blocks = 1; blocks <= std::min<int64_t>(panels, threads); ++blocks) {
    const int64_t tile_blocks = even_parts(threads, blocks, ceil_div(tiles, most_tiles), tiles);
    const double own_tiles = double(ceil_div(tiles, tile_blocks)),
                 cols = double(ceil_div(panels, blocks) * nr);
    const double products = double(groups * 4) * cols * (own_tiles * kPlanes + kFilter);
    const double transforms =
        own_tiles * (inputs * kInput + cols * kOutput * double(ceil_div(conv.inputs, 192)));
    const double cost = double(ceil_div(tile_blocks * blocks, threads)) * (products + transforms) *
                        kernel.product_cost;
    if (cost < best.cost) best = {tile_blocks, blocks, cost};
  }
  return best;
}

// The windows of whole tiles.
Window in_tiles(Window window) {
  for (int axis : {1, 2}) window.axes[axis].output = round_up(window.axes[axis].output, kOutputs);
  return window;
}

Int8WinogradTile tile_at(const Window& exact, const Window& staged, const uint8_t* src,
                         int64_t index) {
  const int64_t height = exact.axes[1].output, width = exact.axes[2].output;
  const int64_t across = ceil_div(width, kOutputs), down = ceil_div(height, kOutputs);
  const Pixel first{index / (across * down), 0, index / across % down * kOutputs,
                    index % across * kOutputs};
  return {src + staged.corner(first).offset, (first.n * height + first.y) * width + first.x,
          int(std::min(kOutputs, height - first.y)), int(std::min(kOutputs, width - first.x))};
}

}  // namespace

Runner plan_int8_winograd(Request& request, const Kernels& kernels) {
  auto& op = request.op<ps_convolution_desc_t>();
  const bool was_asked_for = op.alg_kind == ps_convolution_winograd;
  const auto epilogue = resolve_activations(request);
  const Convolution conv(op);
  if (!epilogue || !conv.suits_winograd() || conv.transposed || conv.grouped ||
      !is_8_bit(op.src_desc) || conv.inputs * 9 > kMaxInt8Depth || !element_count(op.dst_desc) ||
      !resolve_algorithm(op, ps_convolution_winograd) || !resolve_panels(op, kernels))
    return {};
  const Window window = in_tiles(conv.window);
  const int64_t tiles = window.batch * window.output_pixels() / (kOutputs * kOutputs);
  const Blocks cut = best_cut(kernels, conv, tiles, request.threads);
  const double direct = 9 * double(element_count(op.dst_desc)) * double(conv.inputs);
  if (!was_asked_for && cut.cost * request.threads > 0.85 * direct) return {};
  const auto source = stage_int8_source(request, op.src_desc, window, false, conv.inputs);
  if (!source) return {};

  const Int8WinogradKernels* kernel = kernels.int8_winograd;
  const int64_t groups = ceil_div(conv.inputs, 4), nr = kernels.int8->gemm.nr;
  const PerThread<std::byte> scratch(
      request, kernel->scratch_size(ceil_div(tiles, cut.tile_blocks), groups));
  return [=, panel_stride = stride(op.weights_desc, 0),
          threads = request.threads](const Args& args) {
    const uint8_t* src = static_cast<const uint8_t*>(source->values.read(args));
    const Epilogue bound = epilogue->bind(args);
    parallel_for(threads, cut.tile_blocks * cut.panel_blocks, [&](int64_t task, int thread) {
      const Range own = split(tiles, cut.tile_blocks, task / cut.panel_blocks),
                  panels =
                      split(ceil_div(conv.outputs, nr), cut.panel_blocks, task % cut.panel_blocks);
      Int8WinogradTile list[kMaxTiles];
      for (int64_t i = 0; i < own.size(); ++i)
        list[i] = tile_at(conv.window, source->window, src, own.begin + i);
      kernel->run({.tiles = list,
                   .count = int(own.size()),
                   .line_stride = source->window.axes[1].src_stride,
                   .pixel_stride = source->window.axes[2].src_stride,
                   .groups = groups,
                   .panels = args.get<int8_t>(PS_ARG_WEIGHTS) + panels.begin * panel_stride,
                   .panel_stride = panel_stride,
                   .cols = std::min(conv.outputs, panels.end * nr) - panels.begin * nr,
                   .scratch = scratch.of(args, thread),
                   .out = from(epilogue->output(args, bound), 0, panels.begin * nr),
                   .width = conv.window.axes[2].output});
    });
  };
}

}  // namespace primserve
