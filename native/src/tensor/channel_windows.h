// Runs a window kernel over a channels-last tensor, in runs of pixels that share their taps.
#pragma once

#include "kernels/window.h"
#include "platform/scratch.h"
#include "tensor/window.h"

namespace primserve {

class ChannelWindows {
 public:
  ChannelWindows(Request& request, const Window& window, int64_t channels);

  // Calls body(run) for each run. `weights`, if any, are [taps][channels].
  void run(const Args& args, const float* weights, const Output& out,
           FunctionRef<void(WindowRun&)> body) const;

 private:
  Window window_;
  int64_t channels_;
  int threads_;
  PerThread<Tap> taps_;
};

}  // namespace primserve
