#include "primitives/weighted.h"

#include "primitives/reference.h"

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

}  // namespace primserve
