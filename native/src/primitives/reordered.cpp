// Runs the best direct implementation on copies of the arguments whose layouts it declines.
#include <optional>
#include <utility>

#include "primitives/selection.h"
#include "tensor/copy.h"

namespace primserve {
namespace {

std::vector<Desc*> descs_of(Request& request) {
  std::vector<Desc*> descs = request.family->reorderable(request);
  for (Desc& source : request.sources) descs.push_back(&source);
  for (PostOp& post_op : request.attr.post_ops.entries) descs.push_back(&post_op.src);
  return descs;
}

// The request with its tensors dense in `order`. If `open`, the operation's own are `any` instead.
Request with_other_layouts(const Request& asked, bool open, Order (*order)(int)) {
  Request request = asked;
  const std::vector<Desc*> descs = descs_of(request);
  const size_t own = descs.size() - asked.sources.size() - asked.attr.post_ops.entries.size();
  for (size_t i = 0; i < descs.size(); ++i) {
    Desc& desc = *descs[i];
    // Biases, scales and statistics are fine as they are. A matrix of s8 may be weights.
    if (!present(desc) || desc.format == ps_any ||
        (desc.ndims <= 2 && desc.data_type != ps_s8 && resolve_layout(desc, row_major(desc.ndims))))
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
      const Request request = with_other_layouts(asked, open, order);
      for (size_t index = 0; list[index].implementation.create != kReordered.create; ++index) {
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

struct Staged {
  int role;
  int64_t scratch = 0;
  std::optional<Copy> in = {}, out = {};
};

Runner reordered(Request& request, const Kernels& kernels) {
  const auto inner = best_direct(request);
  if (!inner) return {};
  // The caller sees the layouts that it gave, and for the others what the implementation chose.
  Request asked = std::exchange(request, inner->resolved);
  const std::vector<Desc*> given = descs_of(asked), shown = descs_of(request);
  for (size_t i = 0; i < given.size(); ++i) {
    if (present(*given[i]) && given[i]->format != ps_any) *shown[i] = *given[i];
  }
  const std::vector<Argument> arguments = list_arguments(request);
  std::vector<Staged> staging;
  for (const auto& [role, wanted, is_output] : inner->arguments) {
    const Desc& desc = arguments.at(staging.size()).desc;
    Staged& staged = staging.emplace_back(Staged{role});
    if (same_layout(desc, wanted)) continue;
    // A tile's panels may not divide the caller's blocks.
    if (!Copy::supports(desc, wanted)) return {};
    staged.scratch = request.reserve_scratch<std::byte>(byte_size(wanted));
    if (!is_output || is_accumulated(request, role)) staged.in.emplace(kernels, desc, wanted);
    if (is_output) staged.out.emplace(kernels, wanted, desc);
  }
  const int64_t pointers = request.reserve_scratch<void*>(int64_t(staging.size()));
  return [inner, staging, pointers, threads = request.threads](const Args& args) {
    void** const data = args.scratch<void*>(pointers);
    for (size_t i = 0; i < staging.size(); ++i) {
      const Staged& staged = staging[i];
      void* const given = args.get<void>(staged.role);
      data[i] = staged.in || staged.out ? args.scratch<void>(staged.scratch) : given;
      if (!staged.in) continue;
      staged.in->run(threads, given, data[i]);
      compensate(inner->arguments[i].desc, data[i]);
    }
    inner->run(Args(inner->arguments, data, args.scratch<std::byte>(0)));
    for (size_t i = 0; i < staging.size(); ++i) {
      if (staging[i].out) staging[i].out->run(threads, data[i], args.get<void>(staging[i].role));
    }
  };
}

}  // namespace

const Implementation kReordered = {"reordered", reordered, kTranspose, true};

}  // namespace primserve
