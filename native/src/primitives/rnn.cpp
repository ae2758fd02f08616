#include "drivers/rnn.h"

#include "primitives/reference.h"
#include "primitives/rnn_reference.h"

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

void check_cell(const ps_rnn_cell_desc_t& cell) {
  check_algorithm(ps_rnn, cell.cell_kind);
  const ps_alg_kind_t f = cell.activation_kind;
  require(cell.cell_kind != ps_vanilla_rnn || f == ps_eltwise_relu || f == ps_eltwise_tanh ||
              f == ps_eltwise_logistic,
          "a vanilla RNN's activation is relu, tanh or logistic, not ", ps_alg_kind2str(f));
}

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  const bool is_backward = op.prop_kind == ps_backward;
  if (!is_backward) check_forward(op.prop_kind);
  check_cell(op.cell_desc);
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
                            {l, d, s.states, s.batch, s.carried},
                            {l, d, s.inputs, s.gates, h},
                            {l, d, s.carried, s.gates, h},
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
  require(s.carried == h || (s.steps <= 1 && s.cell != ps_vanilla_gru),
          "several steps, and a vanilla GRU, need as many state channels as hidden ones, got ",
          s.carried, " and ", h);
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

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  const RnnShape s(op);
  return join(ps_prop_kind2str(op.prop_kind), ",fdata:", format_name(op.src_layer_desc),
              " fwei:", format_name(op.weights_layer_desc), ",alg:", ps_alg_kind2str(s.cell), "_",
              ps_rnn_direction2str(op.direction), ",l", s.layers, "t", s.steps, "mb", s.batch,
              "sic", s.carried, "slc", s.inputs, "dic", s.channels, "dlc",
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
bool settle_data(Op& op) {
  for (const Slot& slot : kSlots) {
    settle_row_major({&(op.*slot.diff)});
    if (slot.role != PS_ARG_WEIGHTS_LAYER && slot.role != PS_ARG_WEIGHTS_ITER)
      settle_row_major({&(op.*slot.desc)});
  }
  return has_known_types(op);
}

Runner vectorised(Request& request, const Kernels& kernels) {
  return settle_data(request.op<Op>()) ? plan_rnn(request, kernels) : Runner{};
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  settle_row_major({&op.weights_layer_desc, &op.weights_iter_desc});
  return settle_data(op) ? rnn_reference(request) : Runner{};
}

const Listed kFamily({
    .kind = ps_rnn,
    .op_query = ps_query_rnn_d,
    .op_size = sizeof(Op),
    .algorithms = {ps_vanilla_rnn, ps_vanilla_lstm, ps_vanilla_gru, ps_gru_linear_before_reset},
    .data_types = {ps_f32, ps_u8, ps_s8},
    .attributes = kRnnQuantization,
    .check = check_op,
    .arguments = arguments,
    .describe = describe,
    .implementations = {{"gemm", vectorised}, {"ref", reference}},
    .prop_kinds = {ps_forward_training, ps_forward_inference, ps_backward},
});

// `descs` has the seven tensors, and then perhaps their gradients.
void init(Op* destination, ps_prop_kind_t prop_kind, const ps_rnn_cell_desc_t* cell,
          ps_rnn_direction_t direction,
          const std::array<const Desc*, 2 * std::size(kSlots)>& descs) {
  Op op = {};
  op.primitive_kind = ps_rnn;
  op.prop_kind = prop_kind;
  op.cell_desc = deref(cell);
  op.direction = direction;
  for (size_t i = 0; i < std::size(kSlots); ++i) {
    op.*kSlots[i].desc = optional(descs[i]);
    op.*kSlots[i].diff = optional(descs[i + std::size(kSlots)]);
  }
  init_op(destination, op);
}

}  // namespace
}  // namespace primserve

using namespace primserve;

ps_status_t ps_rnn_cell_desc_init(ps_rnn_cell_desc_t* rnn_cell_desc, ps_alg_kind_t kind,
                                  ps_alg_kind_t f, unsigned int flags, float alpha,
                                  float clipping) {
  return guard([&] {
    const ps_rnn_cell_desc_t cell = {kind, f, flags, flags & ps_rnn_cell_with_relu ? alpha : 0,
                                     flags & ps_rnn_cell_with_clipping ? clipping : 0};
    check_cell(cell);
    deref(rnn_cell_desc) = cell;
  });
}

int ps_rnn_cell_get_gates_count(const ps_rnn_cell_desc_t* rnn_cell_desc) {
  switch (rnn_cell_desc ? rnn_cell_desc->cell_kind : ps_alg_kind_undef) {
    case ps_vanilla_rnn: return 1;
    case ps_vanilla_lstm: return 4;
    case ps_vanilla_gru:
    case ps_gru_linear_before_reset: return 3;
    default: return 0;
  }
}

int ps_rnn_cell_get_states_count(const ps_rnn_cell_desc_t* rnn_cell_desc) {
  const int gates = ps_rnn_cell_get_gates_count(rnn_cell_desc);
  return gates == 4 ? 2 : gates != 0;
}

ps_status_t ps_rnn_forward_desc_init(
    ps_rnn_desc_t* rnn_desc, ps_prop_kind_t prop_kind, const ps_rnn_cell_desc_t* rnn_cell_desc,
    ps_rnn_direction_t direction, const ps_memory_desc_t* src_layer_desc,
    const ps_memory_desc_t* src_iter_desc, const ps_memory_desc_t* weights_layer_desc,
    const ps_memory_desc_t* weights_iter_desc, const ps_memory_desc_t* bias_desc,
    const ps_memory_desc_t* dst_layer_desc, const ps_memory_desc_t* dst_iter_desc) {
  return guard([&] {
    check_forward(prop_kind);
    init(rnn_desc, prop_kind, rnn_cell_desc, direction,
         {src_layer_desc, src_iter_desc, weights_layer_desc, weights_iter_desc, bias_desc,
          dst_layer_desc, dst_iter_desc});
  });
}

ps_status_t ps_rnn_backward_desc_init(
    ps_rnn_desc_t* rnn_desc, ps_prop_kind_t prop_kind, const ps_rnn_cell_desc_t* rnn_cell_desc,
    ps_rnn_direction_t direction, const ps_memory_desc_t* src_layer_desc,
    const ps_memory_desc_t* src_iter_desc, const ps_memory_desc_t* weights_layer_desc,
    const ps_memory_desc_t* weights_iter_desc, const ps_memory_desc_t* bias_desc,
    const ps_memory_desc_t* dst_layer_desc, const ps_memory_desc_t* dst_iter_desc,
    const ps_memory_desc_t* diff_src_layer_desc, const ps_memory_desc_t* diff_src_iter_desc,
    const ps_memory_desc_t* diff_weights_layer_desc, const ps_memory_desc_t* diff_weights_iter_desc,
    const ps_memory_desc_t* diff_bias_desc, const ps_memory_desc_t* diff_dst_layer_desc,
    const ps_memory_desc_t* diff_dst_iter_desc) {
  return guard([&] {
    require(prop_kind == ps_backward, "expected propagation kind backward, got ",
            ps_prop_kind2str(prop_kind));
    init(rnn_desc, prop_kind, rnn_cell_desc, direction,
         {src_layer_desc, src_iter_desc, weights_layer_desc, weights_iter_desc, bias_desc,
          dst_layer_desc, dst_iter_desc, diff_src_layer_desc, diff_src_iter_desc,
          diff_weights_layer_desc, diff_weights_iter_desc, diff_bias_desc, diff_dst_layer_desc,
          diff_dst_iter_desc});
  });
}
