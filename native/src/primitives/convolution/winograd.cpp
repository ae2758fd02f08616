// 3x3 convolution by Winograd's F(4x4, 3x3): 36 GEMMs of [tiles, inputs] by
// [inputs, outputs], with a quarter of the multiplications.
//
// The weights stay in the direct layout and are transformed on every run. Stored, they would be
// four times as large, and streaming that from memory costs more than the transform.
// Of the transformed inputs and weights, the smaller is made once and shared by the threads. Each
// task makes its own pieces of the larger, and uses them while they are in its cache.
//
// The transforms mix all 6x6 inputs of a tile, so an outlier, an infinity or a NaN would reach
// outputs whose windows do not hold it. Such a tile is found from its own inputs, and computed
// directly.
#include "kernels/winograd.h"

#include "kernels/gemm.h"
#include "platform/scratch.h"
#include "platform/topology.h"
#include "primitives/convolution/convolution.h"

namespace primserve {
namespace {

// A plane of freshly transformed weights. Six this large outgrow L1, but measure faster than
// smaller ones, whose GEMMs are too short to repay their calls.
constexpr int64_t kPlaneFloats = 2048;
// With fewer rows than this, a GEMM tile has too few accumulators to keep the FMA units busy.
constexpr int64_t kFewestTiles = 4;

// Whether it beats the direct convolution, in multiply-adds for each pair of channels. It looks at
// one image, so that an answer's rounding does not depend on the batch that it came in.
bool pays(const Convolution& conv, int64_t tiles_per_image) {
  // As measured: what a transform costs for one channel, and a matrix tile to start and finish.
  constexpr double kInput = 200, kOutput = 200, kWeights = 110, kTileOverhead = 8;
  // Groups run one after another, so each must be worth sharing among threads.
  if (conv.groups > 1 && std::min(conv.inputs, conv.outputs) < 32) return false;
  const double inputs = double(conv.inputs), outputs = double(conv.outputs);
  const double tile =
      kWinogradPlanes * (1 + kTileOverhead / inputs) + kInput / outputs + kOutput / inputs;
  return double(tiles_per_image) * tile + kWeights < 0.85 * 9 * double(conv.window.output_pixels());
}

class Winograd {
 public:
  Winograd(Request& request, const Kernels& kernels, const Convolution& conv,
           const EpiloguePlan& epilogue)
      : kernels_(&kernels),
        threads_(request.threads),
        conv_(conv),
        epilogue_(epilogue),
        zeros_(conv.inputs),
        tiles_across_(ceil_div(width().output, kWinogradOutputs)),
        tiles_per_image_(tiles_across_ * ceil_div(height().output, kWinogradOutputs)),
        tiles_(conv.window.batch * tiles_per_image_),
        panels_(ceil_div(conv.outputs, kernels.gemm->f32.nr)),
        shares_weights_(conv.outputs < tiles_),
        is_few_(!shares_weights_ && tiles_ <= kFewTiles && kernels.winograd->multiply_few) {
    const int64_t cols = kernels.gemm->f32.nr;
    // A task's transformed inputs, and as many results, take half of L2.
    const int64_t task_floats = l2_bytes() / 4 / sizeof(float);
    if (shares_weights_) {
      kc_ = round_up(conv.inputs, kernels.lanes);
      const int64_t row_tiles = ceil_div(tiles_, kernels.gemm->f32.mr);
      const int64_t fitting = task_floats / (kWinogradPlanes * kc_ * kernels.gemm->f32.mr);
      // A single row tile would wait for the weights to come from L3, but beats an idle thread.
      const int64_t least = ceil_div(row_tiles, std::max<int64_t>(fitting, 2));
      tasks_ = even_parts(threads_, 1, least, std::max(least, tiles_ / kFewestTiles));
      tiles_per_task_ =
          round_up(ceil_div(tiles_, std::max<int64_t>(tasks_, 1)), kernels.gemm->f32.mr);
      panels_at_once_ =
          std::clamp<int64_t>(task_floats / (kWinogradPlanes * tiles_per_task_ * cols), 1, panels_);
    } else {
      kc_ = round_up(ceil_div(conv.inputs, ceil_div(conv.inputs, kPlaneFloats / cols)),
                     kernels.lanes);
      // With too few panels for the threads, the planes are shared out too.
      plane_parts_ = few_parts(threads_, panels_, 1, kWinogradPlanes / planes_together());
      tasks_ = panels_ * plane_parts_;
      tiles_per_task_ = tiles_;
      if (is_few_) kc_ = kFewTilesChunk, tiles_per_task_ = kFewTiles;
    }
    input_plane_ = spaced(tiles_per_task_ * kc_);
    weights_plane_ = spaced(kc_ * cols * (shares_weights_ ? panels_ : 1));
    product_plane_ = spaced(tiles_per_task_ * panels_at_once_ * cols);
    const int64_t inputs = ceil_div(conv.inputs, kc_) * kWinogradPlanes * input_plane_;
    const int64_t weights = (shares_weights_ ? kWinogradPlanes : kWinogradInputs) * weights_plane_;

    shared_ = request.reserve_scratch(shares_weights_ ? weights : inputs);
    is_safe_ = request.reserve_scratch<bool>(tiles_);
    if (plane_parts_ > 1) {
      shared_products_ = request.reserve_scratch(panels_ * kWinogradPlanes * product_plane_);
    } else {
      products_ = {request, kWinogradPlanes * product_plane_};
    }
    own_ = {request, shares_weights_ ? inputs : weights};
  }

  bool pays() const { return primserve::pays(conv_, tiles_per_image_); }

  void operator()(const Args& args) const {
    const Epilogue epilogue = epilogue_.bind(args);
    for (int64_t group = 0; group < conv_.groups; ++group) {
      const int64_t col = group * conv_.outputs;
      run_group(args, {args.get(PS_ARG_SRC) + group * conv_.inputs,
                       args.get(PS_ARG_WEIGHTS) + group * panels_ * panel_floats(),
                       {args.get(PS_ARG_DST) + col, epilogue_.dst_stride(), &epilogue, 0, col},
                       args.scratch<bool>(is_safe_)});
    }
  }

 private:
  struct Group {
    const float *src, *filters;
    Output dst;
    bool* is_safe;  // for each tile
  };

  void run_group(const Args& args, const Group& group) const {
    float* shared = args.scratch(shared_);
    if (shares_weights_) {
      parallel_ranges(threads_, panels_ * kWinogradInputs, kWinogradInputs * tap_floats(),
                      [&](Range rows, int) { transform_panels(group.filters, rows, shared); });
    } else {
      parallel_ranges(threads_, tiles_, kWinogradPlanes * conv_.inputs, [&](Range tiles, int) {
        transform_inputs(group, tiles, shared + tiles.begin * kc_);
      });
    }
    if (plane_parts_ > 1) return run_by_planes(args, group);
    parallel_for(threads_, tasks_, [&](int64_t task, int thread) {
      float *products = products_.of(args, thread), *own = own_.of(args, thread);
      if (!shares_weights_) {
        multiply_by_filters(shared, group.filters, task, {0, kWinogradPlanes}, own, products);
        return write_outputs(products, {0, tiles_}, {task, task + 1}, group);
      }
      const Range tiles = split(tiles_, tasks_, task);
      transform_inputs(group, tiles, own);
      for (int64_t first = 0; first < panels_; first += panels_at_once_) {
        const Range panels{first, std::min(panels_, first + panels_at_once_)};
        multiply_by_shared(own, tiles.size(), shared, panels, products);
        write_outputs(products, tiles, panels, group);
      }
    });
  }

  // A tile's outputs need all of its planes, so they wait for a region of their own.
  void run_by_planes(const Args& args, const Group& group) const {
    const auto products = [&](int64_t panel) {
      return args.scratch(shared_products_) + panel * kWinogradPlanes * product_plane_;
    };
    parallel_for(threads_, tasks_, [&](int64_t task, int thread) {
      const int64_t panel = task / plane_parts_;
      const int unit = planes_together();
      const Range units = spread(kWinogradPlanes / unit, plane_parts_, task % plane_parts_);
      multiply_by_filters(args.scratch(shared_), group.filters, panel,
                          {units.begin * unit, units.end * unit}, own_.of(args, thread),
                          products(panel));
    });
    const int64_t nr = kernels_->gemm->f32.nr;
    parallel_ranges(threads_, panels_ * tiles_, 2 * kWinogradPlanes * nr, [&](Range part, int) {
      for (int64_t item = part.begin; item < part.end; ++item) {
        const int64_t panel = item / tiles_, tile = item % tiles_;
        write_outputs(products(panel) + tile * nr, {tile, tile + 1}, {panel, panel + 1}, group);
      }
    });
  }

  struct Tile {
    Pixel first;     // output
    int rows, cols;  // of its outputs that exist
  };
  using TilePixels = std::array<const float*, kWinogradPlanes>;

  const WindowAxis& height() const { return conv_.window.axes[1]; }
  const WindowAxis& width() const { return conv_.window.axes[2]; }
  int planes_together() const { return is_few_ ? kWinogradInputs : 1; }
  int64_t tap_floats() const { return conv_.inputs * kernels_->gemm->f32.nr; }
  int64_t panel_floats() const { return 9 * tap_floats(); }

  Tile tile_at(int64_t index) const {
    const int64_t within = index % tiles_per_image_;
    const int64_t y = within / tiles_across_ * kWinogradOutputs,
                  x = within % tiles_across_ * kWinogradOutputs;
    return {{index / tiles_per_image_, 0, y, x},
            int(std::min<int64_t>(kWinogradOutputs, height().output - y)),
            int(std::min<int64_t>(kWinogradOutputs, width().output - x))};
  }

  TilePixels inputs_of(const float* src, const Tile& tile) const {
    const WindowAxis &h = height(), &w = width();
    const Place corner = conv_.window.corner(tile.first);
    TilePixels pixels;
    for (int y = 0; y < kWinogradInputs; ++y) {
      for (int x = 0; x < kWinogradInputs; ++x) {
        pixels[y * kWinogradInputs + x] =
            h.contains(corner.y + y) && w.contains(corner.x + x)
                ? src + (corner.offset + y * h.src_stride + x * w.src_stride)
                : zeros_.data();
      }
    }
    return pixels;
  }

  // To [chunks of channels][planes][tiles][kc], the order in which the GEMMs read them.
  void transform_inputs(const Group& group, Range tiles, float* out) const {
    for (int64_t index = tiles.begin; index < tiles.end; ++index, out += kc_) {
      const Tile tile = tile_at(index);
      const TilePixels pixels = inputs_of(group.src, tile);
      float* chunk = out;
      for (int64_t first = 0; first < conv_.inputs;
           first += kc_, chunk += kWinogradPlanes * input_plane_) {
        kernels_->winograd->input(pixels.data(), first,
                                  {chunk, input_plane_, std::min(kc_, conv_.inputs - first)});
      }
      group.is_safe[index] =
          kernels_->winograd->is_safe(pixels.data(), conv_.inputs, tile.rows, tile.cols);
    }
  }

  // A deconvolution reads its nine taps backwards.
  int64_t first_tap() const { return conv_.transposed ? 8 * tap_floats() : 0; }
  int64_t tap_stride() const { return conv_.transposed ? -tap_floats() : tap_floats(); }

  void transform_weights(const float* taps, int row, Planes out) const {
    kernels_->winograd->weights(taps + first_tap(), tap_stride(), row, out);
  }

  // To [planes][panels][inputs][nr]. Each panel has six of the `rows`.
  void transform_panels(const float* filters, Range rows, float* out) const {
    for (int64_t index = rows.begin; index < rows.end; ++index) {
      const int64_t panel = index / kWinogradInputs;
      const int row = int(index % kWinogradInputs);
      float* planes = out + row * kWinogradInputs * weights_plane_ + panel * tap_floats();
      transform_weights(filters + panel * panel_floats(), row,
                        {planes, weights_plane_, tap_floats()});
    }
  }

  TileArgs plane_gemm(Range panels, int64_t k, bool accumulate) const {
    const int64_t nr = kernels_->gemm->f32.nr;
    const int64_t end = std::min(panels.end * nr, round_up(conv_.outputs, kernels_->lanes));
    return {.kc = k,
            .panel_stride = tap_floats() * kFloatBytes,
            .cols = end - panels.begin * nr,
            .accumulate = accumulate,
            .out = {nullptr, panels_at_once_ * nr, nullptr, 0, 0}};
  }

  void multiply_by_shared(const float* inputs, int64_t tiles, const float* weights, Range panels,
                          float* products) const {
    const GemmKernel& kernel = kernels_->gemm->f32;
    TileArgs gemm = plane_gemm(panels, conv_.inputs, false);
    for (int plane = 0; plane < kWinogradPlanes; ++plane) {
      gemm.b = weights + plane * weights_plane_ + panels.begin * tap_floats();
      gemm.prefetch = uintptr_t(gemm.b) + weights_plane_ * kFloatBytes;
      gemm.prefetch_step = kernel.nr * kFloatBytes;
      gemm.out.data = products + plane * product_plane_;
      gemm_block(kernel, gemm, inputs + plane * input_plane_, kc_ * kFloatBytes, int(tiles));
    }
  }

  // All tiles by one panel of filters, transformed a few channels and six planes at a time.
  void multiply_by_filters(const float* inputs, const float* filters, int64_t index, Range planes,
                           float* weights, float* products) const {
    if (is_few_) return multiply_few(inputs, filters, index, planes, products);
    const float* const panel = filters + index * panel_floats();
    const GemmKernel& kernel = kernels_->gemm->f32;
    const int64_t nr = kernel.nr;
    for (int64_t first = 0; first < conv_.inputs;
         first += kc_, inputs += kWinogradPlanes * input_plane_) {
      TileArgs gemm =
          plane_gemm({index, index + 1}, std::min(kc_, conv_.inputs - first), first > 0);
      const int64_t next = first + kc_ < conv_.inputs ? (first + kc_) * nr : panel_floats();
      for (int plane = int(planes.begin); plane < planes.end; ++plane) {
        const int row = plane / kWinogradInputs, col = plane % kWinogradInputs;
        if (col == 0 || plane == planes.begin)
          transform_weights(panel + first * nr, row, {weights, weights_plane_, gemm.kc * nr});
        gemm.b = weights + col * weights_plane_;
        // The 36 GEMMs of a chunk prefetch the next one's nine taps from memory, a quarter each.
        gemm.prefetch = uintptr_t(panel) +
                        (next + plane / 4 * tap_floats() + plane % 4 * kc_ * nr / 4) * kFloatBytes;
        gemm.prefetch_step = nr * kFloatBytes / 4;
        gemm.out.data = products + plane * product_plane_;
        gemm_block(kernel, gemm, inputs + plane * input_plane_, kc_ * kFloatBytes, int(tiles_));
      }
    }
  }

  void multiply_few(const float* inputs, const float* filters, int64_t index, Range planes,
                    float* products) const {
    static_assert(spaced(kFewTiles * kFewTilesChunk) == kFewTilesPlane);
    const int64_t nr = kernels_->gemm->f32.nr;
    const float* const panel = filters + index * panel_floats() + first_tap();
    for (int64_t first = 0; first < conv_.inputs; first += kc_) {
      const FewTiles chunk{
          .inputs = inputs + first / kc_ * kWinogradPlanes * input_plane_,
          .channels = std::min(kc_, conv_.inputs - first),
          .taps = panel + first * nr,
          .tap_stride = tap_stride(),
          .next_taps = first + kc_ < conv_.inputs ? kc_ * nr : panel_floats() - first * nr,
          .products = {products, product_plane_, std::min(nr, conv_.outputs - index * nr)},
          .accumulate = first > 0};
      for (int plane = int(planes.begin); plane < planes.end; plane += kWinogradInputs)
        kernels_->winograd->multiply_few(chunk, plane / kWinogradInputs);
    }
  }

  void write_outputs(float* products, Range tiles, Range panels, const Group& group) const {
    const int64_t nr = kernels_->gemm->f32.nr, left = panels.begin * nr;
    const int64_t channels = std::min(conv_.outputs, panels.end * nr) - left;
    for (int64_t index = tiles.begin; index < tiles.end;
         ++index, products += panels_at_once_ * nr) {
      const Tile tile = tile_at(index);
      const Output out = from(
          group.dst,
          (tile.first.n * height().output + tile.first.y) * width().output + tile.first.x, left);
      if (group.is_safe[index]) {
        kernels_->winograd->output({products, product_plane_, channels}, out, width().output,
                                   tile.rows, tile.cols);
      } else {
        compute_directly(tile, inputs_of(group.src, tile),
                         group.filters + panels.begin * panel_floats(), channels, out);
      }
    }
  }

  void compute_directly(const Tile& tile, const TilePixels& pixels, const float* filters,
                        int64_t channels, const Output& out) const {
    const GemmKernel& kernel = kernels_->gemm->f32;
    const void* a[9 * kMaxMr];
    for (int y = 0; y < tile.rows; ++y) {
      for (int tap = 0; tap < 9; ++tap) {
        std::copy_n(&pixels[(y + tap / 3) * kWinogradInputs + tap % 3], tile.cols,
                    a + (conv_.transposed ? 8 - tap : tap) * kernel.mr);
      }
      kernel.run({.a = a,
                  .rows = tile.cols,
                  .taps = 9,
                  .kc = conv_.inputs,
                  .b = filters,
                  .panel_stride = panel_floats() * kFloatBytes,
                  .cols = channels,
                  .out = from(out, y * width().output, 0),
                  .prefetch = uintptr_t(filters)});
    }
  }

  const Kernels* kernels_;
  int threads_;
  Convolution conv_;
  EpiloguePlan epilogue_;
  std::vector<float> zeros_;
  int64_t tiles_across_, tiles_per_image_, tiles_, panels_;
  bool shares_weights_;
  bool is_few_;  // the weights are transformed in registers
  int64_t kc_;   // input channels in a chunk
  int64_t tasks_, tiles_per_task_, panels_at_once_ = 1, plane_parts_ = 1;
  int64_t input_plane_, weights_plane_, product_plane_;  // strides
  int64_t shared_, is_safe_, shared_products_ = 0;
  PerThread<> own_, products_;
};

}  // namespace

Runner plan_winograd_convolution(Request& request, const Kernels& kernels) {
  auto& op = request.op<ps_convolution_desc_t>();
  const auto epilogue = resolve_activations(request);
  Convolution conv(op);
  if (!epilogue || !conv.suits_winograd() || (conv.transposed && !conv.mirror(op.src_desc)))
    return {};
  const bool was_asked_for = op.alg_kind == ps_convolution_winograd;
  if (!resolve_algorithm(op, ps_convolution_winograd) || !all_f32({&op.weights_desc}) ||
      !resolve_panels(op, kernels))
    return {};
  const Winograd winograd(request, kernels, conv, *epilogue);
  return was_asked_for || winograd.pays() ? winograd : Runner{};
}

}  // namespace primserve
