// Scratch memory of which each thread has its own part.
#pragma once

#include "core/primitive.h"

namespace primserve {

template <class T = float>
class PerThread {
 public:
  PerThread() = default;
  // Parts are whole cache lines, so that no two threads write to one.
  PerThread(ScratchLayout& layout, int threads, int64_t count)
      : bytes_(round_up(count * int64_t{sizeof(T)}, kAlignment)),
        offset_(layout.reserve_scratch<std::byte>(bytes_ * threads)) {}
  PerThread(Request& request, int64_t count) : PerThread(request, request.threads, count) {}

  T* of(const Scratch& memory, int thread) const {
    return memory.scratch<T>(offset_ + thread * bytes_);
  }

 private:
  int64_t bytes_ = 0, offset_ = 0;
};

}  // namespace primserve
