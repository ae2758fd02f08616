#include "primitives/selection.h"

#include <map>

#include "platform/cpu.h"
#include "platform/fp_mode.h"
#include "primitives/verbose.h"
#include "tensor/copy.h"
#include "tensor/layout.h"

namespace primserve {
namespace {

std::vector<Candidate> list_candidates(const Family& family) {
  std::vector<Candidate> list;
  for (const Kernels& kernels : usable_kernels()) {
    const auto add = [&](const Implementation& each) {
      list.push_back({join(each.name, ":", kernels.isa), each, &kernels});
    };
    std::ranges::for_each(family.implementations, add);
    // The best kernels, with copies around them, are faster than lesser kernels without.
    if (&kernels == &usable_kernels().front() && family.reorderable) add(kReordered);
  }
  list.push_back({"ref:any", {"ref", family.reference, {}, true}, &usable_kernels().back(), true});
  return list;
}

// Whatever an implementation does to the padding of an output, it is zero afterwards.
Runner finishing(Runner run, const Argument& output) {
  if (!has_padding(output.desc) && !has_compensation(output.desc)) return run;
  return [run = std::move(run), output, padding = Padding(output.desc)](const Args& args) {
    run(args);
    padding.clear(args.get<void>(output.role));
    compensate(output.desc, args.get<void>(output.role));
  };
}

void check_attributes(const Request& request) {
  const std::vector<Argument> arguments = request.family->arguments(request);
  const Desc& dst = std::ranges::find(arguments, true, &Argument::is_output)->desc;
  const Attributes& attr = request.attr;
  require(!present(attr.live_rows) || broadcasts_to(attr.live_rows, dst), "live rows ",
          attr.live_rows, " do not broadcast to dst ", dst);
  require(attr.scale_mask >> dst.ndims == 0, "the scale mask names an axis that dst lacks");
  int64_t scales = 1;
  for (int axis = 0; axis < dst.ndims; ++axis) {
    if (attr.scale_mask >> axis & 1) scales *= dst.dims[axis];
  }
  require(scales == int64_t(attr.scales.size()), "expected ", scales, " output scales, got ",
          attr.scales.size());
  for (const PostOp& post_op : attr.post_ops.entries) {
    require(!present(post_op.src) || broadcasts_to(post_op.src, dst), "a post-op's source ",
            post_op.src, " does not broadcast to dst ", dst);
  }
  for (const auto& [role, scales, zero_points] : attr.quantization) {
    const auto tensor = std::ranges::find(arguments, role, &Argument::role);
    const ps_data_type_t type =
        tensor == arguments.end() ? ps_data_type_undef : tensor->desc.data_type;
    require(type == ps_s8 || type == ps_u8, "argument ", role, " is quantised, but not s8 or u8");
    require(!present(zero_points) || zero_points.data_type == type, "zero points ", zero_points,
            " differ in type from their tensor");
    for (const Desc& each : {scales, zero_points}) {
      require(!present(each) || broadcasts_to(each, dst), "parameters ", each,
              " do not broadcast to dst ", dst);
    }
  }
  if (!attr.quantization.empty() && !std::ranges::count(arguments, PS_ARG_DST, &Argument::role))
    fail(ps_unimplemented, "only a forward pass takes quantised arguments");
}

}  // namespace

const std::vector<Candidate>& candidates(const Family& family) {
  static const auto lists = [] {
    std::map<const Family*, std::vector<Candidate>> all;
    for (const Family* each : families()) all[each] = list_candidates(*each);
    return all;
  }();
  return lists.at(&family);
}

// The attributes' tensors come after the primitive's own inputs.
std::vector<Argument> list_arguments(const Request& request) {
  const std::vector<Argument> own = request.family->arguments(request);
  const auto for_each = [&](auto visit) {
    for (const Argument& each : own) {
      if (!each.is_output) visit(each.role, each.desc, false);
    }
    int role = PS_ARG_POST_OP_SRC;
    for (const PostOp& post_op : request.attr.post_ops.entries) visit(role++, post_op.src, false);
    visit(PS_ARG_LIVE_ROWS, request.attr.live_rows, false);
    for (const auto& [tensor, scales, zero_points] : request.attr.quantization) {
      visit(PS_ARG_SCALES + tensor, scales, false);
      visit(PS_ARG_ZERO_POINTS + tensor, zero_points, false);
    }
    for (const Argument& each : own) {
      if (each.is_output) visit(each.role, each.desc, true);
    }
  };
  // Descriptors are large and every cached plan keeps this list, so it gets no spare room.
  size_t count = 0;
  for_each([&](int, const Desc& desc, bool) { count += present(desc); });
  std::vector<Argument> arguments;
  arguments.reserve(count);
  for_each([&](int role, const Desc& desc, bool is_output) {
    if (present(desc)) arguments.push_back({role, desc, is_output});
  });
  return arguments;
}

std::shared_ptr<const Operation> try_candidate(const Request& request, size_t index) {
  const Candidate& candidate = candidates(*request.family)[index];
  if (!request.attr.quantization.empty() && !candidate.implementation.quantizes) return nullptr;
  Request resolved = request;
  Runner run = candidate.implementation.create(resolved, *candidate.kernels);
  if (!run) return nullptr;
  std::vector<Argument> arguments = list_arguments(resolved);
  const size_t inputs = std::ranges::count(arguments, false, &Argument::is_output);
  for (size_t i = inputs; i < arguments.size(); ++i) run = finishing(std::move(run), arguments[i]);
  return std::make_shared<Operation>(
      Operation{request, std::move(resolved), index, std::move(run), std::move(arguments), inputs});
}

std::shared_ptr<const Operation> choose(const Request& request, size_t first) {
  const std::vector<Candidate>& list = candidates(*request.family);
  for (size_t index = first; index < list.size(); ++index) {
    // When iterating, an earlier implementation has already taken these layouts without copies.
    if (first > 0 && list[index].implementation.create == kReordered.create) continue;
    if (auto operation = try_candidate(request, index)) return operation;
  }
  return nullptr;
}

std::shared_ptr<const Operation> choose_best(const Request& request) {
  const Family& family = *request.family;
  family.check(request);
  const char* kind = ps_prim_kind2str(family.kind);
  for (const Argument& argument : family.arguments(request)) {
    const ps_data_type_t type = argument.desc.data_type;
    if (is_narrow_float(type) && !std::ranges::count(family.data_types, type))
      fail(ps_unimplemented, kind, " does not take ", ps_dt2str(type));
  }
  const unsigned used = (request.attr.leaves_values() ? 0 : kScalesAndPostOps) |
                        (present(request.attr.live_rows) ? kLiveRows : 0) |
                        (request.attr.quantization.empty() ? 0 : kQuantization) |
                        (request.attr.has_rnn_quantization() ? kRnnQuantization : 0);
  if (used) {
    if (used & ~family.attributes) fail(ps_unimplemented, kind, " does not take these attributes");
    check_attributes(request);
  }
  auto operation = choose(request, 0);
  if (!operation)
    fail(ps_unimplemented, "nothing implements ", kind, ": ", family.describe(request));
  return operation;
}

void Operation::execute(void* const* data, void* scratchpad) const {
  const auto is_empty = [](const Argument& a) { return element_count(a.desc) == 0; };
  if (std::all_of(arguments.begin() + input_count, arguments.end(), is_empty)) return;
  const Trace trace(1, "exec", *this);
  const FlushDenormals flush;
  const uintptr_t aligned = (uintptr_t(scratchpad) + kAlignment - 1) / kAlignment * kAlignment;
  run(Args(arguments, data, reinterpret_cast<std::byte*>(aligned)));
}

}  // namespace primserve
