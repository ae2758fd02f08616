#include "primitives/chain/depth_first.h"

#include <map>

#include "platform/scratch.h"
#include "platform/topology.h"
#include "tensor/window.h"

namespace primserve {
namespace {

constexpr int kRowAxis = 2;

// Calls body(op) with the descriptor of a convolution or a pooling.
template <class Body>
auto with_op(Request& request, Body body) {
  return request.family->kind == ps_pooling ? body(request.op<ps_pooling_desc_t>())
                                            : body(request.op<ps_convolution_desc_t>());
}

class Stage {
 public:
  Stage(const Operation& whole, bool is_last) : whole_(&whole), request_(whole.resolved) {
    request_.threads = 1;
    request_.scratch_bytes = 0;
    with_op(request_, [&]<class Op>(const Op& op) {
      if constexpr (std::is_same_v<Op, ps_pooling_desc_t>) {
        rows_ = Window(op, op.kernel).axes[1];
      } else {
        rows_ = Window(op, op.weights_desc.dims + op.weights_desc.ndims - 2).axes[1];
      }
      // Winograd would round differently in each block.
      Desc dst = op.dst_desc;
      suits_ = op.alg_kind != ps_convolution_winograd &&
               (is_last || resolve_layout(dst, channels_last(4))) && op.padding[0][0] < span() &&
               op.padding[1][0] < span();
      row_bytes_ = int64_t{dst.dims[1]} * dst.dims[3] * size_of(dst.data_type);
    });
  }

  bool suits() const { return suits_; }
  int64_t height() const { return rows_.output; }
  int64_t row_bytes() const { return row_bytes_; }

  Range inputs_for(Range outputs) const {
    const Range padded = padded_inputs(outputs);
    return {std::max<int64_t>(padded.begin, 0), std::min(padded.end, rows_.input)};
  }

  // The same implementation on some rows of one image, or NULL. Blocks that look alike share it.
  std::shared_ptr<const Operation> on_rows(Range outputs) {
    const Range padded = padded_inputs(outputs), inputs = inputs_for(outputs);
    const int above = int(inputs.begin - padded.begin), below = int(padded.end - inputs.end);
    auto& block = blocks_[{outputs.size(), above, below}];
    if (block) return block;
    const auto cut = [](Desc& desc, Range rows) {
      desc.dims[0] = desc.layout_desc.blocking.padding_dims[0] = 1;
      desc.dims[kRowAxis] = desc.layout_desc.blocking.padding_dims[kRowAxis] = int(rows.size());
    };
    Request request = request_;
    with_op(request, [&](auto& op) {
      cut(op.src_desc, inputs);
      cut(op.dst_desc, outputs);
      op.padding[0][0] = above;
      op.padding[1][0] = below;
    });
    for (PostOp& post_op : request.attr.post_ops.entries) {
      if (present(post_op.src))
        cut(post_op.src, post_op.src.dims[kRowAxis] == 1 ? Range{0, 1} : outputs);
    }
    block = choose(request, whole_->candidate);
    return block && block->candidate == whole_->candidate ? block : nullptr;
  }

 private:
  int64_t span() const { return (rows_.kernel - 1) * rows_.spacing + 1; }
  Range padded_inputs(Range outputs) const {
    return {rows_.input_at(outputs.begin, 0), rows_.input_at(outputs.end - 1, 0) + span()};
  }

  const Operation* whole_;
  Request request_;
  WindowAxis rows_;
  bool suits_;
  int64_t row_bytes_;
  std::map<std::array<int64_t, 3>, std::shared_ptr<const Operation>> blocks_;
};

// One stage's work on one block of rows. Its buffer then holds `kept` rows from the block before,
// which the next stage's windows overlap, followed by the new ones.
struct StageRun {
  size_t stage;
  Range kept;  // in the buffer, before they move to its front
  int64_t first_input, first_output;
  std::shared_ptr<const Operation> operation;  // NULL if no new rows are needed
};

class DepthFirstChain {
 public:
  DepthFirstChain(Request& request, std::vector<Stage>& stages)
      : wholes_(request.stages), threads_(request.threads) {
    const int64_t height = stages.back().height();
    images_ = wholes_[0]->arguments[0].desc.dims[0];
    // Each part computes again the rows that it shares with its neighbour, so parts are few.
    const int64_t parts = even_parts(threads_, images_, 1, height);
    // The rows in flight between all stages leave the rest of L2 to their weights.
    int64_t block_rows = 1;
    while (block_rows < height && bytes_in_flight(stages, block_rows + 1) <= l2_bytes() * 5 / 8)
      ++block_rows;
    std::vector<int64_t> most_rows(stages.size());
    for (int64_t part = 0; part < parts; ++part)
      schedule(stages, split(height, parts, part), block_rows, most_rows);
    for (size_t i = 0; i < stages.size(); ++i) {
      row_bytes_.push_back(stages[i].row_bytes());
      buffers_.emplace_back(request,
                            i + 1 < stages.size() ? most_rows[i] * row_bytes_[i] : stage_scratch_);
    }
  }

  bool is_complete() const { return is_complete_; }

  void operator()(const Args& args) const {
    const int64_t parts = int64_t(schedules_.size());
    parallel_for(threads_, images_ * parts, [&](int64_t task, int thread) {
      for (const StageRun& work : schedules_[task % parts]) {
        run(work, args, task / parts, thread);
      }
    });
  }

 private:
  static int64_t bytes_in_flight(const std::vector<Stage>& stages, int64_t block_rows) {
    const int64_t middle = (stages.back().height() - block_rows) / 2;
    Range rows{middle, middle + block_rows};
    int64_t bytes = 0;
    for (size_t i = stages.size() - 1; i > 0; --i) {
      rows = stages[i].inputs_for(rows);
      bytes += rows.size() * stages[i - 1].row_bytes();
    }
    return bytes;
  }

  void schedule(std::vector<Stage>& stages, Range part, int64_t block_rows,
                std::vector<int64_t>& most_rows) {
    std::vector<StageRun>& runs = schedules_.emplace_back();
    std::vector<Range> held(stages.size());
    for (int64_t top = part.begin; top < part.end; top += block_rows) {
      const size_t block_start = runs.size();
      Range needed{top, std::min(part.end, top + block_rows)};
      for (size_t i = stages.size(); i-- > 0 && needed.size() > 0;) {
        const Range fresh{std::max(needed.begin, held[i].end), needed.end},
            inputs = stages[i].inputs_for(fresh);
        StageRun work{i,
                      {needed.begin - held[i].begin, fresh.begin - held[i].begin},
                      inputs.begin,
                      fresh.begin,
                      nullptr};
        if (fresh.size() > 0) {
          work.operation = stages[i].on_rows(fresh);
          is_complete_ &= work.operation != nullptr;
          if (work.operation)
            stage_scratch_ = std::max(stage_scratch_, work.operation->resolved.scratch_bytes);
        }
        runs.insert(runs.begin() + block_start, work);
        most_rows[i] = std::max(most_rows[i], needed.size());
        held[i] = needed;
        needed = fresh.size() > 0 ? inputs : Range{};
      }
    }
  }

  void run(const StageRun& work, const Args& args, int64_t image, int thread) const {
    const size_t i = work.stage;
    std::byte* buffer = buffers_[i].of(args, thread);
    const int64_t kept_bytes = work.kept.size() * row_bytes_[i];
    if (kept_bytes) std::memmove(buffer, buffer + work.kept.begin * row_bytes_[i], kept_bytes);
    if (!work.operation) return;
    StageData data;
    std::ranges::transform(wholes_[i]->arguments, data.begin(), [&](const Argument& a) -> void* {
      const int role = chain_role(a.role, i, wholes_.size());
      if (!role) return a.is_output ? buffer + kept_bytes : buffers_[i - 1].of(args, thread);
      if (a.role == PS_ARG_WEIGHTS || a.role == PS_ARG_BIAS) return args.get(role);
      return args.get(role) +
             offset_of(a.desc,
                       {image, 0, role == PS_ARG_SRC ? work.first_input : work.first_output});
    });
    work.operation->run(
        Args(work.operation->arguments, data.data(), buffers_.back().of(args, thread)));
  }

  std::vector<std::shared_ptr<const Operation>> wholes_;
  int threads_;
  int64_t images_;
  std::vector<std::vector<StageRun>> schedules_;  // one for each part of an image
  std::vector<int64_t> row_bytes_;
  // The last stage writes to dst, so its buffer is the scratchpad of all stages.
  std::vector<PerThread<std::byte>> buffers_;
  int64_t stage_scratch_ = 0;
  bool is_complete_ = true;
};

}  // namespace

Runner plan_depth_first(Request& request, const Kernels& kernels) {
  std::vector<Stage> stages;
  for (const auto& whole : request.stages) {
    const Candidate& chosen = whole->chosen();
    const Desc& src = whole->arguments[0].desc;
    if (chosen.kernels != &kernels || chosen.is_reference || src.ndims != 4 || !all_f32({&src}))
      return {};
    if (!stages.emplace_back(*whole, whole == request.stages.back()).suits()) return {};
  }
  const DepthFirstChain chain(request, stages);
  return chain.is_complete() ? chain : Runner{};
}

}  // namespace primserve
