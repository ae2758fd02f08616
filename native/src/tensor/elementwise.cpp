#include "tensor/elementwise.h"

#include "core/hoisted.h"
#include "kernels/convert.h"
#include "kernels/elementwise.h"
#include "kernels/transpose.h"
#include "tensor/copy.h"
#include "tensor/quantization.h"

namespace primserve {
namespace {

// Works on pieces of rows in `Number`: float, or what `with_number` gives for any other type. An
// operand that is not a plain row of those goes through a buffer.
template <class Number>
class Binary {
 public:
  // `tensors` and `roles` are dst, the sources, and then the operands of the post-ops.
  Binary(const Request& request, const Kernels& kernels, ps_alg_kind_t alg,
         const std::vector<Desc>& tensors, const std::vector<int>& roles)
      : kernels_(&kernels),
        threads_(request.threads),
        alg_(alg),
        outer_(LoopNest::over(tensors)),
        inner_(outer_.take_innermost()) {
    for (size_t i = 0; i < tensors.size(); ++i) {
      const ps_data_type_t type = tensors[i].data_type;
      const bool in_place = type == kWorking && inner_.strides[i] <= 1;
      const RowConverter converter =
          i ? row_converter(type, kWorking) : row_converter(kWorking, type);
      tensors_.push_back({roles[i], size_of(type), in_place ? nullptr : converter,
                          request.attr.quantization_of(roles[i]).role ? type : ps_data_type_undef});
    }
    for (const PostOp& op : request.attr.post_ops.entries) {
      post_ops_.push_back({{op.alg, op.alpha, op.beta, op.scale, {}, 0}, op.kind == ps_binary});
    }
    adds_int8_ = kIsFloat && alg == ps_binary_add && post_ops_.empty() && tensors_[0].quantized &&
                 tensors_[1].quantized == ps_u8 && tensors_[2].quantized == ps_u8 &&
                 std::count(&inner_.strides[0], &inner_.strides[3], 1) == 3;
    const auto is_vector = [](const auto& op) {
      return !op.second || has_vector_form(op.first.alg);
    };
    if (kIsFloat && alg && alg != ps_binary_select && has_vector_form(alg) &&
        std::ranges::all_of(post_ops_, is_vector) && 0 < inner_.size &&
        inner_.size <= kChunkInL1 / 2 && !adds_int8_ && converts_rows_at_once())
      rows_ = outer_.take_innermost();
  }

  void operator()(const Args& args) const {
    Pointers data = {};
    Conversions how = {};
    for (size_t i = 0; i < tensors_.size(); ++i) {
      data[i] = args.get<std::byte>(tensors_[i].role);
      if (tensors_[i].quantized)
        how[i] = conversion_of(args, tensors_[i].role, tensors_[i].quantized);
    }
    how[0].by_reciprocal = alg_ != ps_alg_kind_undef;
    if (rows_.size != 1) {
      return outer_.for_each_chunk(
          threads_, rows_, kChunkInL1 / inner_.size, inner_.size,
          [&](const Offsets& at, int64_t rows) { run_chunk(data, how, at, rows, inner_.size); });
    }
    // With a large ratio of scales, the zero points would not cancel to within a rounding.
    const auto is_like = [&](const Conversion& source) {
      return std::abs(source.scale / how[0].scale) < 64;
    };
    const bool in_int8 = adds_int8_ && is_like(how[1]) && is_like(how[2]);
    const int64_t longest = in_int8 ? kChunkInL1 * sizeof(float) : kChunkInL1;
    outer_.for_each_chunk(threads_, inner_, longest, 1, [&](const Offsets& at, int64_t count) {
      if (!in_int8) return run_chunk(data, how, at, 1, count);
      kernels_->convert->add_int8(how.data(), data[1] + at[1], data[2] + at[2], data[0] + at[0],
                                  count);
    });
  }

 private:
  static constexpr bool kIsFloat = std::is_same_v<Number, float>;
  static constexpr ps_data_type_t kWorking = kIsFloat                           ? ps_f32
                                             : std::is_floating_point_v<Number> ? ps_f64
                                             : std::is_signed_v<Number>         ? ps_s64
                                                                                : ps_u64;
  using Pointers = std::array<std::byte*, kMaxOperands>;
  using Conversions = std::array<Conversion, kMaxOperands>;

  struct Tensor {
    int role;
    int64_t element_size;
    RowConverter converter;    // NULL if the data can be used where it is
    ps_data_type_t quantized;  // its type, if it has a scale or a zero point
  };

  struct Row {
    const Number* data;
    bool varies;
    int64_t stride = 0;  // to the next row of a chunk
    Number operator[](int64_t i) const { return data[varies ? i : 0]; }
  };

  // Whether each tensor that needs converting is quantised, and has its rows end to end or, as the
  // gates of a squeeze-excite block do, repeats one.
  bool converts_rows_at_once() const {
    const LoopNest::Loop rows = LoopNest(outer_).take_innermost();
    for (size_t i = 0; i < tensors_.size(); ++i) {
      const bool suits = tensors_[i].quantized && inner_.strides[i] == 1 &&
                         (rows.strides[i] == inner_.size || (i > 0 && rows.strides[i] == 0));
      if (tensors_[i].converter && !suits) return false;
    }
    return true;
  }

  void combine(ps_alg_kind_t alg, Row a, Row b, Number* dst, int64_t dst_stride, int64_t rows,
               int64_t count) const {
    if constexpr (kIsFloat) {
      if (has_vector_form(alg)) {
        // Rows without gaps are one long row, which fills the vectors.
        const auto joins = [&](Row row) { return row.stride == (row.varies ? count : 0); };
        if (dst_stride == count && joins(a) && joins(b)) count *= std::exchange(rows, 1);
        return kernels_->elementwise->binary_rows(alg, {a.data, a.varies, a.stride},
                                                  {b.data, b.varies, b.stride}, dst, dst_stride,
                                                  rows, count);
      }
    }
    with_binary_function<Number>(alg, [=](auto function) {
      if (a.varies && b.varies) {
        std::transform(a.data, a.data + count, b.data, dst, function);
      } else if (a.varies) {
        std::transform(a.data, a.data + count, dst,
                       [&, y = b[0]](Number x) { return function(x, y); });
      } else {
        for (int64_t i = 0; i < count; ++i) dst[i] = function(a[i], b[i]);
      }
    });
  }

  void dequantize(const Conversion& how, const void* source, int64_t step, float* buffer,
                  int64_t count) const {
    uint8_t adjacent[kChunkInL1];
    if (step > 1) {
      for (int64_t i = 0; i < count; ++i)
        adjacent[i] = static_cast<const uint8_t*>(source)[i * step];
    }
    kernels_->convert->from_integers(how, step > 1 ? adjacent : source, buffer, step ? count : 1);
  }

  void run_chunk(const Pointers& data, const Conversions& how, const Offsets& at, int64_t rows,
                 int64_t count) const {
    alignas(kAlignment) Number buffers[3][kChunkInL1];
    size_t next = 1;
    const auto read = [&](Number* buffer) {
      const size_t i = next++;
      const void* source = data[i] + at[i] * tensors_[i].element_size;
      const bool varies = inner_.strides[i] != 0;
      if (!tensors_[i].converter)
        return Row{static_cast<const Number*>(source), varies, rows_.strides[i]};
      if constexpr (kIsFloat) {
        if (tensors_[i].quantized) {
          const int64_t stride = rows > 1 ? rows_.strides[i] : 0;
          dequantize(how[i], source, inner_.strides[i], buffer, stride ? rows * count : count);
          return Row{buffer, varies, stride};
        }
      }
      tensors_[i].converter(source, inner_.strides[i], buffer, 1, varies ? count : 1);
      return Row{buffer, varies};
    };
    void* dst = data[0] + at[0] * tensors_[0].element_size;
    // Only the last step writes to dst, which may be an operand of any step.
    size_t steps_left = post_ops_.size() + 1;
    Number* result;
    int64_t stride;
    const auto next_step = [&](bool takes_gaps) {
      const bool is_final = --steps_left == 0 && !tensors_[0].converter &&
                            (takes_gaps || rows == 1 || rows_.strides[0] == count);
      result = is_final ? static_cast<Number*>(dst) : buffers[2];
      stride = is_final ? rows_.strides[0] : count;
    };
    next_step(true);
    const Row a = read(buffers[0]), b = alg_ ? read(buffers[1]) : a;
    if constexpr (kIsFloat) {
      if (!alg_ && a.varies && post_ops_.empty() && tensors_[0].quantized)
        return kernels_->convert->to_integers(how[0], a.data, dst, count);
    }
    if (!alg_) {
      a.varies ? std::copy_n(a.data, count, result) : std::fill_n(result, count, *a.data);
    } else if (alg_ == ps_binary_select) {
      const std::byte* condition = data[next] + at[next];
      const int64_t step = inner_.strides[next++];
      for (int64_t i = 0; i < count; ++i)
        result[i] = condition[i * step] != std::byte{} ? a[i] : b[i];
    } else {
      combine(alg_, a, b, result, stride, rows, count);
    }
    if constexpr (kIsFloat) {
      for (const auto& [step, is_binary] : post_ops_) {
        next_step(is_binary);
        is_binary ? combine(step.alg, {buffers[2], true, count}, read(buffers[0]), result, stride,
                            rows, count)
                  : kernels_->elementwise->eltwise(step, buffers[2], result, rows * count);
      }
      if (tensors_[0].quantized)
        return kernels_->convert->to_integers(how[0], result, dst, rows * count);
      if (rows > 1 && result != dst)
        kernels_->copy->copy_rows(result, count, static_cast<float*>(dst), rows_.strides[0], rows,
                                  count);
    }
    if (tensors_[0].converter) tensors_[0].converter(result, 1, dst, inner_.strides[0], count);
  }

  const Kernels* kernels_;
  int threads_;
  ps_alg_kind_t alg_;
  LoopNest outer_;
  LoopNest::Loop inner_;
  LoopNest::Loop rows_;  // Short rows of floats go several to a chunk. Otherwise its size is 1.
  std::vector<Tensor> tensors_;
  std::vector<std::pair<PostOpArgs, bool>> post_ops_;
  bool adds_int8_;  // a residual connection, which needs no buffers
};

}  // namespace

Runner plan_binary(Request& request, const Kernels& kernels, const ps_binary_desc_t& op) {
  const Attributes& attr = request.attr;
  const bool is_float = op.src_desc[0].data_type == ps_f32 || !attr.quantization.empty();
  if (attr.has_scales() || attr.round_mode != ps_round_nearest ||
      !(is_float || attr.leaves_values()))
    return {};
  std::vector<Desc> tensors = {op.dst_desc};
  std::vector<int> roles = {PS_ARG_DST};
  const auto add = [&](const Desc& desc, int role) {
    if (!present(desc)) return;
    tensors.push_back(desc);
    roles.push_back(role);
  };
  for (int i = 0; i < 3; ++i) add(op.src_desc[i], PS_ARG_SRC_0 + i);
  int role = PS_ARG_POST_OP_SRC;
  for (const PostOp& post_op : attr.post_ops.entries) {
    if (post_op.kind == ps_sum) return {};
    add(post_op.src, role++);
  }
  if (!std::ranges::all_of(tensors, is_plain)) return {};
  if (!std::ranges::all_of(roles, [&](int each) { return is_per_tensor(attr, each); })) return {};
  if (attr.quantization_of(PS_ARG_DST).role &&
      LoopNest::over(tensors).take_innermost().strides[0] > 1)
    return {};
  if (is_float) return Binary<float>(request, kernels, op.alg_kind, tensors, roles);
  return with_number(op.src_desc[0].data_type, [&]<class Number>(Number) -> Runner {
    return Binary<Number>(request, kernels, op.alg_kind, tensors, roles);
  });
}

}  // namespace primserve
