// The lines that PRIMSERVE_VERBOSE and ps_set_verbose ask for.
#pragma once

#include <atomic>
#include <chrono>

#include "primitives/selection.h"

namespace primserve {

std::atomic<int>& verbose_level();

// Prints a line with the time until its destruction, if the verbose level is at least `level`.
class Trace {
 public:
  Trace(int level, const char* event, const Operation& operation);
  ~Trace();
  Trace(const Trace&) = delete;

 private:
  std::string line_;
  std::chrono::steady_clock::time_point start_;
};

// Pieces of Family::describe.
std::string describe_copy(const Desc& src, const Desc& dst, size_t sources);
std::string describe_data(ps_prop_kind_t prop_kind, const Desc& data, const std::string& aux,
                          const Desc& diff = {});

// For a descriptor with `src_desc`, `dst_desc` and `alg_kind`.
template <class Op>
std::string describe_src_to_dst(const Request& request) {
  const Op& op = request.op<Op>();
  return join("undef,fsrc:", format_name(op.src_desc), " fdst:", format_name(op.dst_desc),
              ",alg:", ps_alg_kind2str(op.alg_kind), ",", shape_text(op.src_desc), ":",
              shape_text(op.dst_desc));
}

}  // namespace primserve
