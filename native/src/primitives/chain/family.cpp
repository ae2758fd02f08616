#include "primitives/chain/depth_first.h"

namespace primserve {
namespace {

const Desc& dst_of(const Operation& stage) { return stage.arguments[stage.input_count].desc; }

void check_op(const Request& request) {
  const auto& stages = request.stages;
  for (size_t i = 0; i < stages.size(); ++i) {
    const ps_primitive_kind_t kind = stages[i]->resolved.family->kind;
    require((kind == ps_convolution || kind == ps_pooling) &&
                stages[i]->arguments.size() == stages[i]->input_count + 1 &&
                stages[i]->arguments.back().role == PS_ARG_DST,
            "stage ", i, " is not a forward convolution or a pooling with one output");
    if (i == 0) continue;
    require(same_layout(dst_of(*stages[i - 1]), stages[i]->arguments[0].desc), "stage ", i,
            " does not read what the one before it writes");
    require(std::ranges::count(stages[i - 1]->resolved.attr.post_ops.entries, ps_sum,
                               &PostOp::kind) == 0,
            "only the last stage has an old dst to add");
  }
}

std::vector<Argument> arguments(const Request& request) {
  std::vector<Argument> list;
  for (size_t i = 0; i < request.stages.size(); ++i) {
    for (Argument argument : request.stages[i]->arguments) {
      argument.role = chain_role(argument.role, i, request.stages.size());
      if (argument.role) list.push_back(argument);
    }
  }
  return list;
}

std::string describe(const Request& request) {
  std::string shapes = shape_text(request.stages[0]->arguments[0].desc);
  for (const auto& stage : request.stages) shapes += join(":", shape_text(dst_of(*stage)));
  return join("undef,,num:", request.stages.size(), ",", shapes);
}

// One whole stage after another.
Runner reference(Request& request, const Kernels&) {
  std::vector<int64_t> results, scratchpads;
  for (const auto& stage : request.stages) {
    results.push_back(request.reserve_scratch<std::byte>(byte_size(dst_of(*stage))));
    scratchpads.push_back(request.reserve_scratch<std::byte>(stage->scratchpad_size()));
  }
  return [stages = request.stages, results, scratchpads](const Args& args) {
    for (size_t i = 0; i < stages.size(); ++i) {
      StageData data;
      std::ranges::transform(stages[i]->arguments, data.begin(), [&](const Argument& a) {
        const int role = chain_role(a.role, i, stages.size());
        return role ? args.get(role) : args.scratch(results[a.is_output ? i : i - 1]);
      });
      stages[i]->execute(data.data(), args.scratch(scratchpads[i]));
    }
  };
}

const Registration kFamily({
    .kind = ps_chain,
    .op_size = sizeof(ps_primitive_kind_t),
    .data_types = {ps_f32},
    .check = check_op,
    .arguments = arguments,
    .describe = describe,
    .implementations = {{"bands", plan_depth_first, kGemm}},
    .reference = reference,
});

}  // namespace
}  // namespace primserve
