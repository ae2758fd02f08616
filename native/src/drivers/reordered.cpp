// Runs the best direct implementation on copies of the arguments whose layouts it declines.
#include <optional>
#include <utility>

#include "core/candidates.h"
#include "drivers/copy.h"

namespace primserve {
namespace {

// The descriptors that a request holds of its arguments. An operation's own are found by their
// bytes, which spares every family a second list of them.
std::vector<Desc*> descs_of(Request& request, const Request& asked) {
  const std::vector<Argument> arguments = asked.family->arguments(asked);
  std::vector<Desc*> descs;
  for (size_t at = 0; at + sizeof(Desc) <= asked.family->op_size; at += alignof(Desc)) {
    const auto lies_here = [&](const Argument& a) {
      return present(a.desc) && !std::memcmp(&asked.op<std::byte>() + at, &a.desc, sizeof(Desc));
    };
    if (std::ranges::none_of(arguments, lies_here)) continue;
    descs.push_back(reinterpret_cast<Desc*>(&request.op<std::byte>() + at));
    at += sizeof(Desc) - alignof(Desc);
  }
  for (Desc& source : request.sources) descs.push_back(&source);
  for (PostOp& post_op : request.attr.post_ops.entries) descs.push_back(&post_op.src);
  return descs;
}

// The request with other layouts: those of the operation `any` if `open`, the rest in `order`.
Request loosened(const Request& asked, bool open, Order (*order)(int)) {
  Request request = asked;
  const std::vector<Desc*> descs = descs_of(request, asked);
  const size_t own = descs.size() - asked.sources.size() - asked.attr.post_ops.entries.size();
  for (size_t i = 0; i < descs.size(); ++i) {
    Desc& desc = *descs[i];
    // Biases, scales and statistics are fine as they are. A matrix of s8 may be weights.
    if (!present(desc) || desc.format == ps_any ||
        (desc.ndims <= 2 && desc.data_type != ps_s8 && settle(desc, row_major(desc.ndims))))
      continue;
    desc = open && i < own ? named_desc(shape(desc), desc.data_type, ps_any)
                           : dense_desc(shape(desc), desc.data_type, order(desc.ndims));
  }
  return request;
}

std::shared_ptr<const Operation> best_direct(const Request& asked) {
  const std::vector<Candidate>& list = candidates(*asked.family);
  for (bool open : {true, false}) {
    for (auto order : {channels_last, row_major}) {
      const Request request = loosened(asked, open, order);
      for (size_t index = 0; list[index].implementation != &kReordered; ++index) {
        const auto found = try_candidate(request, index);
        const auto is_open = [](const Argument& a) { return a.desc.format == ps_any; };
        if (found && std::ranges::none_of(found->arguments, is_open)) return found;
      }
    }
  }
  return nullptr;
}

// Whether an output's old values count.
bool is_accumulated(const Request& request, int role) {
  return request.family->kind == ps_rnn
             ? role >= PS_ARG_DIFF_WEIGHTS
             : std::ranges::count(request.attr.post_ops.entries, ps_sum, &PostOp::kind) > 0;
}

struct Passage {
  int role;
  int64_t scratch = 0;
  std::optional<Copy> in = {}, out = {};
};

Runner reordered(Request& request, const Kernels& kernels) {
  const auto inner = best_direct(request);
  if (!inner) return {};
  // The caller sees what the implementation settled, but for the layouts that were given.
  Request asked = std::exchange(request, inner->settled);
  const std::vector<Desc*> given = descs_of(asked, asked), shown = descs_of(request, asked);
  for (size_t i = 0; i < given.size(); ++i) {
    if (given[i]->format != ps_any) *shown[i] = *given[i];
  }
  const std::vector<Argument> arguments = list_arguments(request);
  std::vector<Passage> passages;
  for (const auto& [role, wanted, is_output] : inner->arguments) {
    const Desc& desc = arguments.at(passages.size()).desc;
    Passage& passage = passages.emplace_back(Passage{role});
    if (same_layout(desc, wanted)) continue;
    // A tile's panels may not divide the caller's blocks.
    if (!Copy::supports(desc, wanted)) return {};
    passage.scratch = request.reserve_scratch<std::byte>(byte_size(wanted));
    if (!is_output || is_accumulated(request, role)) passage.in.emplace(kernels, desc, wanted);
    if (is_output) passage.out.emplace(kernels, wanted, desc);
  }
  const int64_t pointers = request.reserve_scratch<void*>(int64_t(passages.size()));
  return [inner, passages, pointers, threads = request.threads](const Args& args) {
    void** const data = args.scratch<void*>(pointers);
    for (size_t i = 0; i < passages.size(); ++i) {
      const Passage& passage = passages[i];
      void* const given = args.get<void>(passage.role);
      data[i] = passage.in || passage.out ? args.scratch<void>(passage.scratch) : given;
      if (!passage.in) continue;
      passage.in->run(threads, given, data[i]);
      compensate(inner->arguments[i].desc, data[i]);
    }
    inner->run(Args(inner->arguments, data, args.scratch<std::byte>(0)));
    for (size_t i = 0; i < passages.size(); ++i) {
      if (passages[i].out) passages[i].out->run(threads, data[i], args.get<void>(passages[i].role));
    }
  };
}

}  // namespace

const Implementation kReordered = {"reordered", reordered, true};

}  // namespace primserve
