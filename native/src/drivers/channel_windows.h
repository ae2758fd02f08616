// Runs a window kernel over a channels-last tensor, in runs of pixels that share their taps.
#pragma once

#include "drivers/window.h"

namespace primserve {

class ChannelWindows {
 public:
  ChannelWindows(Request& request, const Window& window, int64_t channels);

  // `weights`, if any, are [taps][channels]. Calls body(run) for each run. For a source of bytes,
  // `out` has no data: its epilogue says where the results go.
  void run(const Args& args, const float* weights, const Output& out,
           const std::function<void(WindowRun&)>& body) const;

 private:
  Window window_;
  int64_t channels_;
  int threads_;
  int64_t taps_per_thread_;
  int64_t scratch_;
};

}  // namespace primserve
