#include "primitives/verbose.h"

#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "platform/cpu.h"

namespace primserve {
namespace {

void print_banner() {
  const ps_version_t& version = *ps_version();
  std::printf("ps_verbose,info,primserve v%d.%d.%d (Git Hash %s),%s\n", version.major,
              version.minor, version.patch, version.hash, usable_kernels().front().isa);
}

}  // namespace

std::atomic<int>& verbose_level() {
  static std::atomic<int> level = [] {
    const char* setting = std::getenv("PRIMSERVE_VERBOSE");
    return setting ? std::atoi(setting) : 0;
  }();
  return level;
}

Trace::Trace(int level, const char* event, const Operation& operation) {
  if (verbose_level() < level) return;
  static std::once_flag banner;
  std::call_once(banner, print_banner);
  const Family& family = *operation.resolved.family;
  line_ = join("ps_verbose,", event, ",", ps_prim_kind2str(family.kind), ",",
               operation.implementation(), ",", family.describe(operation.resolved));
  start_ = std::chrono::steady_clock::now();
}

Trace::~Trace() {
  if (line_.empty()) return;
  const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start_;
  std::printf("%s,%g\n", line_.c_str(), time.count());
  std::fflush(stdout);
}

std::string describe_copy(const Desc& src, const Desc& dst, size_t sources) {
  return join("undef,in:", ps_dt2str(src.data_type), "_", format_name(src),
              " out:", ps_dt2str(dst.data_type), "_", format_name(dst), ",num:", sources, ",",
              shape_text(dst));
}

std::string describe_data(ps_prop_kind_t prop_kind, const Desc& data, const std::string& aux,
                          const Desc& diff) {
  const int* dims = data.dims;
  return join(ps_prop_kind2str(prop_kind), ",fdata:", format_name(data),
              " fdiff:", format_name(diff), ",", aux, ",",
              data.ndims == 4 ? join("mb", dims[0], "ic", dims[1], "ih", dims[2], "iw", dims[3])
                              : shape_text(data));
}

}  // namespace primserve
