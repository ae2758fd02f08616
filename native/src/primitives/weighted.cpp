#include "primitives/weighted.h"

#include "kernels/reduce.h"
#include "primitives/reference.h"
#include "tensor/layout.h"

namespace primserve {

Runner with_reference_bias(Runner run, const Desc& diff_bias, const Desc& diff_dst) {
  if (!run || !present(diff_bias)) return run;
  return [=](const Args& args) {
    run(args);
    const Tensor dy(args, PS_ARG_DIFF_DST, diff_dst), db(args, PS_ARG_DIFF_BIAS, diff_bias);
    for (int64_t channel = 0; channel < diff_bias.dims[0]; ++channel) {
      double sum = 0;
      for_each_index(1, collapsed(diff_dst, 1), [&](Index at) {
        at[1] = channel;
        sum += dy.at(at);
      });
      db.set({channel}, sum);
    }
  };
}

Runner with_bias_gradient(Runner run, Request& request, const Kernels& kernels,
                          const Desc& diff_bias, const Desc& diff_dst) {
  // Channels are summed a vector at a time, and this many pixels stay in L1 from one vector to the
  // next.
  constexpr int64_t kPixels = 64;
  if (!run || !present(diff_bias)) return run;
  const auto step = row_stride(diff_dst, diff_dst, 1);
  const int64_t channels = diff_bias.dims[0], pixels = element_count(diff_dst) / channels;
  if (!step || (*step == 1 && channels > 1) || !is_contiguous(diff_dst, 1) ||
      !is_contiguous(diff_bias, 0) || !all_f32({&diff_bias, &diff_dst})) {
    return {};
  }
  const int64_t blocks = ceil_div(pixels, kPixels);
  const int64_t scratch = request.reserve_scratch(blocks * channels);
  return [=, &kernels, threads = request.threads](const Args& args) {
    run(args);
    float* partial = args.scratch(scratch);
    parallel_ranges(threads, blocks, kPixels * channels, [&](Range part, int) {
      for (int64_t block = part.begin; block < part.end; ++block) {
        const Range rows = piece(pixels, kPixels, block);
        kernels.reduce->reduce(Fold::kSum, args.get(PS_ARG_DIFF_DST) + rows.begin * *step,
                               partial + block * channels, {rows.size(), *step, channels});
      }
    });
    kernels.reduce->reduce(Fold::kSum, partial, args.get(PS_ARG_DIFF_BIAS),
                           {blocks, channels, channels});
  };
}

}  // namespace primserve
