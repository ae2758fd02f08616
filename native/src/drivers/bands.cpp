#include "drivers/bands.h"

#include <map>
#include <numeric>

#include "drivers/window.h"

namespace primserve {
namespace {

// The rows in flight between all stages, beside their weights in a 512 KB L2.
constexpr int64_t kBandBytes = 320 * 1024;

constexpr int kRowAxis = 2;

// Calls body(op) with the descriptor of a convolution or a pooling.
template <class Body>
auto with_op(Request& request, Body body) {
  return request.family->kind == ps_pooling ? body(request.op<ps_pooling_desc_t>())
                                            : body(request.op<ps_convolution_desc_t>());
}

class Stage {
 public:
  explicit Stage(const Operation& whole) : whole_(&whole), request_(whole.settled) {
    request_.threads = 1;
    request_.scratch_bytes = 0;
    with_op(request_, [&]<class Op>(const Op& op) {
      if constexpr (std::is_same_v<Op, ps_pooling_desc_t>) {
        rows_ = Window(op, op.kernel).axes[1];
      } else {
        rows_ = Window(op, op.weights_desc.dims + op.weights_desc.ndims - 2).axes[1];
      }
      // Winograd would round differently in each band.
      Desc dst = op.dst_desc;
      suits_ = op.alg_kind != ps_convolution_winograd && settle(dst, channels_last(4)) &&
               op.padding[0][0] < span() && op.padding[1][0] < span();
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

  // The same implementation on some rows of one image, or NULL. Bands that look alike share it.
  std::shared_ptr<const Operation> on_rows(Range outputs) {
    const Range padded = padded_inputs(outputs), inputs = inputs_for(outputs);
    const int above = int(inputs.begin - padded.begin), below = int(padded.end - inputs.end);
    auto& band = bands_[{outputs.size(), above, below}];
    if (band) return band;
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
    band = choose(request, whole_->candidate);
    return band && band->candidate == whole_->candidate ? band : nullptr;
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
  std::map<std::array<int64_t, 3>, std::shared_ptr<const Operation>> bands_;
};

// One stage's work on one band. Its buffer then holds `kept` rows from the band before, which the
// next stage's windows overlap, followed by the new ones.
struct Move {
  size_t stage;
  Range kept;  // in the buffer, before they move to its front
  int64_t first_input, first_output;
  std::shared_ptr<const Operation> operation;  // NULL if no new rows are needed
};

class Bands {
 public:
  Bands(Request& request, std::vector<Stage>& stages)
      : wholes_(request.stages), threads_(request.threads) {
    const int64_t height = stages.back().height();
    images_ = wholes_[0]->arguments[0].desc.dims[0];
    // Each part computes again the rows that it shares with its neighbour, so parts are few.
    const int64_t parts = std::min(height, threads_ / std::gcd<int64_t>(images_, threads_));
    int64_t band_rows = 1;
    while (band_rows < height && bytes_in_flight(stages, band_rows + 1) <= kBandBytes) ++band_rows;
    std::vector<int64_t> most_rows(stages.size());
    for (int64_t part = 0; part < parts; ++part)
      schedule(stages, split(height, parts, part), band_rows, most_rows);
    for (size_t i = 0; i < stages.size(); ++i) {
      row_bytes_.push_back(stages[i].row_bytes());
      buffers_.push_back(own_bytes_);
      if (i + 1 < stages.size()) own_bytes_ += round_up(most_rows[i] * row_bytes_[i], kAlignment);
    }
    own_bytes_ += round_up(stage_scratch_, kAlignment);
    scratch_ = request.reserve_scratch<std::byte>(own_bytes_ * threads_);
  }

  bool is_complete() const { return is_complete_; }

  void operator()(const Args& args) const {
    const int64_t parts = int64_t(schedules_.size());
    parallel_for(threads_, images_ * parts, [&](int64_t task, int thread) {
      for (const Move& move : schedules_[task % parts]) {
        run(move, args, task / parts, args.scratch<std::byte>(scratch_) + thread * own_bytes_);
      }
    });
  }

 private:
  static int64_t bytes_in_flight(const std::vector<Stage>& stages, int64_t band_rows) {
    const int64_t middle = (stages.back().height() - band_rows) / 2;
    Range rows{middle, middle + band_rows};
    int64_t bytes = 0;
    for (size_t i = stages.size() - 1; i > 0; --i) {
      rows = stages[i].inputs_for(rows);
      bytes += rows.size() * stages[i - 1].row_bytes();
    }
    return bytes;
  }

  void schedule(std::vector<Stage>& stages, Range part, int64_t band_rows,
                std::vector<int64_t>& most_rows) {
    std::vector<Move>& moves = schedules_.emplace_back();
    std::vector<Range> held(stages.size());
    for (int64_t top = part.begin; top < part.end; top += band_rows) {
      const size_t band_start = moves.size();
      Range needed{top, std::min(part.end, top + band_rows)};
      for (size_t i = stages.size(); i-- > 0 && needed.size() > 0;) {
        const Range fresh{std::max(needed.begin, held[i].end), needed.end},
            inputs = stages[i].inputs_for(fresh);
        Move move{i,
                  {needed.begin - held[i].begin, fresh.begin - held[i].begin},
                  inputs.begin,
                  fresh.begin,
                  nullptr};
        if (fresh.size() > 0) {
          move.operation = stages[i].on_rows(fresh);
          is_complete_ &= move.operation != nullptr;
          if (move.operation)
            stage_scratch_ = std::max(stage_scratch_, move.operation->settled.scratch_bytes);
        }
        moves.insert(moves.begin() + band_start, move);
        most_rows[i] = std::max(most_rows[i], needed.size());
        held[i] = needed;
        needed = fresh.size() > 0 ? inputs : Range{};
      }
    }
  }

  void run(const Move& move, const Args& args, int64_t image, std::byte* own) const {
    const size_t i = move.stage;
    std::byte* buffer = own + buffers_[i];
    const int64_t kept_bytes = move.kept.size() * row_bytes_[i];
    if (kept_bytes) std::memmove(buffer, buffer + move.kept.begin * row_bytes_[i], kept_bytes);
    if (!move.operation) return;
    StageData data;
    std::ranges::transform(wholes_[i]->arguments, data.begin(), [&](const Argument& a) -> void* {
      const int role = chain_role(a.role, i, wholes_.size());
      if (!role) return a.is_output ? buffer + kept_bytes : own + buffers_[i - 1];
      if (a.role == PS_ARG_WEIGHTS || a.role == PS_ARG_BIAS) return args.get(role);
      return args.get(role) +
             offset_of(a.desc,
                       {image, 0, role == PS_ARG_SRC ? move.first_input : move.first_output});
    });
    move.operation->run(Args(move.operation->arguments, data.data(), own + buffers_.back()));
  }

  std::vector<std::shared_ptr<const Operation>> wholes_;
  int threads_;
  int64_t images_;
  std::vector<std::vector<Move>> schedules_;  // one for each part of an image
  std::vector<int64_t> row_bytes_;
  std::vector<int64_t> buffers_;  // each stage's offset; the last one's is the stages' own scratch
  int64_t stage_scratch_ = 0, own_bytes_ = 0, scratch_;
  bool is_complete_ = true;
};

}  // namespace

Runner plan_bands(Request& request, const Kernels& kernels) {
  std::vector<Stage> stages;
  for (const auto& whole : request.stages) {
    const Candidate& chosen = candidates(*whole->settled.family)[whole->candidate];
    const Desc& src = whole->arguments[0].desc;
    if (chosen.kernels != &kernels || chosen.name == "ref:any" || src.ndims != 4 ||
        !all_f32({&src}))
      return {};
    if (!stages.emplace_back(*whole).suits()) return {};
  }
  const Bands bands(request, stages);
  return bands.is_complete() ? bands : Runner{};
}

}  // namespace primserve
