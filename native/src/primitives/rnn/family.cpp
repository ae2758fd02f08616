#include "primitives/reference.h"
#include "primitives/rnn/rnn.h"

namespace primserve {
namespace {

using Op = ps_rnn_desc_t;

// The seven tensors in the order of the API, each with its gradient.
struct Slot {
  const char* name;
  int role, diff_role;
  Desc Op::*desc, Op::*diff;
  bool is_optional = false;
};

#define SLOT(name, ROLE, ...) \
  {#name, PS_ARG_##ROLE, PS_ARG_DIFF_##ROLE, &Op::name##_desc, &Op::diff_##name##_desc, __VA_ARGS__}
constexpr Slot kSlots[] = {SLOT(src_layer, SRC_LAYER),
                           SLOT(src_iter, SRC_ITER, true),
                           SLOT(weights_layer, WEIGHTS_LAYER),
                           SLOT(weights_iter, WEIGHTS_ITER),
                           SLOT(bias, BIAS, true),
                           SLOT(dst_layer, DST_LAYER),
                           SLOT(dst_iter, DST_ITER, true)};
#undef SLOT

bool is_result(const Slot& slot) {
  return slot.role == PS_ARG_DST_LAYER || slot.role == PS_ARG_DST_ITER;
}

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  const bool is_backward = op.prop_kind == ps_backward;
  if (!is_backward) check_forward(op.prop_kind);
  const ps_rnn_cell_desc_t& cell = op.cell_desc;
  check_cell(cell);
  const bool is_relu = cell.cell_kind == ps_vanilla_rnn && cell.activation_kind == ps_eltwise_relu;
  if ((is_relu && cell.alpha != 0) || cell.clipping != 0)
    fail(ps_unimplemented, "an RNN cell takes no clipping, and its ReLU no alpha");
  require(unsigned(op.direction) <= ps_bidirectional_sum, "unknown direction ", int(op.direction));
  for (const Slot& slot : kSlots) {
    const Desc &desc = op.*slot.desc, &diff = op.*slot.diff;
    if (present(desc) || !slot.is_optional) check(desc, slot.name);
    if (!is_backward) continue;
    require(present(desc) == present(diff), slot.name, " and its gradient come together");
    if (present(diff)) check(diff, join("diff_", slot.name).c_str());
    require(shape(diff) == shape(desc), "diff_", slot.name, " ", diff, " differs in shape from ",
            desc);
  }
  require(op.src_layer_desc.ndims == 3, "src_layer needs three dimensions, got ",
          op.src_layer_desc);
  for (const Desc* weights : {&op.weights_layer_desc, &op.weights_iter_desc}) {
    require(weights->ndims == 5 && element_count(*weights) > 0,
            "weights need five dimensions, none of them empty, got ", *weights);
  }
  const RnnShape s(op);
  const int64_t l = s.layers, d = s.directions, h = s.channels;
  const Shape expected[] = {{s.steps, s.batch, s.inputs},
                            {l, d, s.states, s.batch, s.state_inputs},
                            {l, d, s.inputs, s.gates, h},
                            {l, d, s.state_inputs, s.gates, h},
                            {l, d, s.gates + (s.cell == ps_gru_linear_before_reset), h},
                            {s.steps, s.batch, s.first_channel(1) + h},
                            {l, d, s.states, s.batch, h}};
  for (const Slot& slot : kSlots) {
    const Desc& desc = op.*slot.desc;
    const Shape& wanted = expected[&slot - kSlots];
    if (!present(desc) || shape(desc) == wanted) continue;
    fail(ps_invalid_arguments, slot.name, " is ", shape_text(desc), ", where ",
         ps_alg_kind2str(s.cell), " ", ps_rnn_direction2str(op.direction), " with weights_layer ",
         shape_text(op.weights_layer_desc), " needs ", shape_text(row_major_desc(wanted)));
  }
  require(l == 1 || s.inputs == h,
          "several layers need as many input channels as hidden ones, got ", s.inputs, " and ", h);
  require(s.state_inputs == h || (s.steps <= 1 && s.cell != ps_vanilla_gru),
          "several steps, and a vanilla GRU, need as many state channels as hidden ones, got ",
          s.state_inputs, " and ", h);
  s.workspace();  // throws if it is too large
  const int64_t scales = request.attr.rnn_weights_scales.size();
  require(scales == 1 || scales == s.gates * h, "expected 1 or ", s.gates * h,
          " weight scales, got ", scales);
}

std::vector<Argument> arguments(const Request& request) {
  const Op& op = request.op<Op>();
  const bool is_backward = op.prop_kind == ps_backward;
  std::vector<Argument> list;
  for (const Slot& slot : kSlots)
    list.push_back({slot.role, op.*slot.desc, is_result(slot) && !is_backward});
  for (const Slot& slot : kSlots) {
    if (is_backward) list.push_back({slot.diff_role, op.*slot.diff, !is_result(slot)});
  }
  if (op.prop_kind != ps_forward_inference)
    list.push_back({PS_ARG_WORKSPACE, RnnShape(op).workspace(), !is_backward});
  std::ranges::stable_partition(list, [](const Argument& a) { return !a.is_output; });
  return list;
}

std::vector<Desc*> reorderable(Request& request) {
  std::vector<Desc*> all;
  for (const Slot& slot : kSlots)
    all.insert(all.end(), {&(request.op<Op>().*slot.desc), &(request.op<Op>().*slot.diff)});
  return all;
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  const RnnShape s(op);
  return join(ps_prop_kind2str(op.prop_kind), ",fdata:", format_name(op.src_layer_desc),
              " fwei:", format_name(op.weights_layer_desc), ",alg:", ps_alg_kind2str(s.cell), "_",
              ps_rnn_direction2str(op.direction), ",l", s.layers, "t", s.steps, "mb", s.batch,
              "sic", s.state_inputs, "slc", s.inputs, "dic", s.channels, "dlc",
              op.dst_layer_desc.dims[2]);
}

// All f32, or the int8 LSTM.
bool has_known_types(const Op& op) {
  if (!is_int8(op)) {
    return std::ranges::all_of(
        kSlots, [&](const Slot& slot) { return all_f32({&(op.*slot.desc), &(op.*slot.diff)}); });
  }
  const auto is_data = [](const Desc& d) { return all_f32({&d}) || d.data_type == ps_u8; };
  return op.cell_desc.cell_kind == ps_vanilla_lstm && op.prop_kind == ps_forward_inference &&
         op.src_layer_desc.data_type == ps_u8 && op.weights_iter_desc.data_type == ps_s8 &&
         all_f32({&op.bias_desc}) && is_data(op.src_iter_desc) && is_data(op.dst_iter_desc) &&
         is_data(op.dst_layer_desc);
}

// Weights are left to the implementation.
bool resolve_data(Op& op) {
  for (const Slot& slot : kSlots) {
    resolve_row_major({&(op.*slot.diff)});
    if (slot.role != PS_ARG_WEIGHTS_LAYER && slot.role != PS_ARG_WEIGHTS_ITER)
      resolve_row_major({&(op.*slot.desc)});
  }
  return has_known_types(op);
}

Runner vectorised(Request& request, const Kernels& kernels) {
  return resolve_data(request.op<Op>()) ? plan_rnn(request, kernels) : Runner{};
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  resolve_row_major({&op.weights_layer_desc, &op.weights_iter_desc});
  return resolve_data(op) ? rnn_reference(request) : Runner{};
}

const Registration kFamily({
    .kind = ps_rnn,
    .op_query = ps_query_rnn_d,
    .op_size = sizeof(Op),
    .reorderable = reorderable,
    .algorithms = {ps_vanilla_rnn, ps_vanilla_lstm, ps_vanilla_gru, ps_gru_linear_before_reset},
    .data_types = {ps_f32, ps_u8, ps_s8},
    .attributes = kRnnQuantization,
    .check = check_op,
    .arguments = arguments,
    .describe = describe,
    .implementations = {{"gemm", vectorised, kGemm}},
    .reference = reference,
    .prop_kinds = {ps_forward_training, ps_forward_inference, ps_backward},
});

}  // namespace
void check_cell(const ps_rnn_cell_desc_t& cell) {
  check_algorithm(ps_rnn, cell.cell_kind);
  const ps_alg_kind_t f = cell.activation_kind;
  require(cell.cell_kind != ps_vanilla_rnn || f == ps_eltwise_relu || f == ps_eltwise_tanh ||
              f == ps_eltwise_logistic,
          "a vanilla RNN's activation is relu, tanh or logistic, not ", ps_alg_kind2str(f));
}

}  // namespace primserve
