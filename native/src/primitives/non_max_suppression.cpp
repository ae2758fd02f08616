#include "platform/scratch.h"
#include "primitives/reference.h"

namespace primserve {
namespace {

using Op = ps_non_max_suppression_desc_t;

void check_op(const Request& request) {
  const Op& op = request.op<Op>();
  const Desc &boxes = op.boxes_desc, &scores = op.scores_desc, &dst = op.dst_desc;
  check(boxes, "boxes");
  check(scores, "scores");
  check(op.thresholds_desc, "thresholds");
  check(dst, "dst");
  require(scores.ndims == 3 && shape(boxes) == Shape{scores.dims[0], scores.dims[2], 4},
          "expected boxes [B, N, 4] and scores [B, C, N], got ", boxes, " and ", scores);
  require(shape(op.thresholds_desc) == Shape{2}, "expected two thresholds, got ",
          op.thresholds_desc);
  require(all_f32({&boxes, &scores, &op.thresholds_desc}), "boxes, scores and thresholds are f32");
  require(
      dst.ndims == 3 && std::equal(dst.dims, dst.dims + 2, scores.dims) && dst.data_type == ps_s64,
      "expected an s64 dst [B, C, K] for scores ", scores, ", got ", dst);
}

std::vector<Argument> arguments(const Request& request) {
  const Op& op = request.op<Op>();
  return {{PS_ARG_SRC, op.boxes_desc},
          {PS_ARG_SRC_1, op.scores_desc},
          {PS_ARG_SRC_2, op.thresholds_desc},
          {PS_ARG_DST, op.dst_desc, true}};
}

std::string describe(const Request& request) {
  const Op& op = request.op<Op>();
  return join("undef,fscores:", format_name(op.scores_desc), ",centered:", op.centered, ",",
              shape_text(op.scores_desc), ":", shape_text(op.dst_desc));
}

struct Box {
  static Box of(const float* v, bool centered) {
    if (centered) return {v[0] - v[2] / 2, v[1] - v[3] / 2, v[0] + v[2] / 2, v[1] + v[3] / 2};
    return {std::min(v[0], v[2]), std::min(v[1], v[3]), std::max(v[0], v[2]), std::max(v[1], v[3])};
  }
  float area() const { return (right - left) * (bottom - top); }

  float left, top, right, bottom;
};

struct Thresholds {
  Thresholds(const Op& op, const Args& args) {
    const Tensor given(args, PS_ARG_SRC_2, op.thresholds_desc);
    iou = float(given.at({0})), score = float(given.at({1}));
    require(iou >= 0 && iou <= 1, "the IoU threshold must lie in [0, 1], got ", iou);
  }

  bool admits(float value) const { return value > score || std::isnan(score); }

  // It has no branch, so that a loop over boxes is vectorised.
  bool suppresses(Box a, Box b) const {
    const float width = std::min(a.right, b.right) - std::max(a.left, b.left);
    const float height = std::min(a.bottom, b.bottom) - std::max(a.top, b.top);
    const float shared = width * height;
    return (width > 0) & (height > 0) & (shared / (a.area() + b.area() - shared) > iou);
  }

  float iou, score;
};

struct Scored {
  // NaN counts as the best score, which keeps the order strict.
  bool operator<(const Scored& other) const {
    if (score < other.score || score > other.score) return score < other.score;
    return std::isnan(score) != std::isnan(other.score) ? !std::isnan(score) : index > other.index;
  }

  float score;
  int32_t index;
};

// Kept boxes, coordinate by coordinate. An unused place holds an empty box, which overlaps nothing.
struct Kept {
  static constexpr int kSize = 16;

  bool suppresses(Thresholds thresholds, Box box) const {
    int found = 0;
#pragma GCC unroll 1
    for (int i = 0; i < kSize; ++i) {
      found |= thresholds.suppresses({left[i], top[i], right[i], bottom[i]}, box);
    }
    return found;
  }

  void set(int i, Box box) {
    if (i == 0) *this = {};
    left[i] = box.left, top[i] = box.top, right[i] = box.right, bottom[i] = box.bottom;
  }

  float left[kSize], top[kSize], right[kSize], bottom[kSize];
};

// A heap gives the candidates best first, without sorting those that are never reached.
Runner by_heap(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  for (Desc* desc : {&op.boxes_desc, &op.scores_desc, &op.thresholds_desc, &op.dst_desc}) {
    if (!resolve_layout(*desc, row_major(desc->ndims))) return {};
  }
  const int64_t classes = op.scores_desc.dims[1], size = op.scores_desc.dims[2];
  const int64_t room = op.dst_desc.dims[2];
  const PerThread<Scored> heaps(request, size);
  const PerThread<Kept> blocks(request, ceil_div(room, Kept::kSize));
  return [=, threads = request.threads](const Args& args) {
    const Thresholds thresholds(op, args);
    parallel_ranges(threads, op.scores_desc.dims[0] * classes, size, [&](Range rows, int thread) {
      Scored* heap = heaps.of(args, thread);
      Kept* kept = blocks.of(args, thread);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const float* boxes = args.get(PS_ARG_SRC) + row / classes * size * 4;
        const float* scores = args.get(PS_ARG_SRC_1) + row * size;
        int64_t *dst = args.get<int64_t>(PS_ARG_DST) + row * room, count = 0;
        Scored* end = heap;
        for (int32_t i = 0; i < size; ++i) {
          if (thresholds.admits(scores[i])) *end++ = {scores[i], i};
        }
        std::make_heap(heap, end);
        while (end != heap && count < room) {
          std::pop_heap(heap, end--);
          const Box box = Box::of(boxes + int64_t{end->index} * 4, op.centered);
          const auto hides = [&](const Kept& block) { return block.suppresses(thresholds, box); };
          if (std::any_of(kept, kept + ceil_div(count, Kept::kSize), hides)) continue;
          kept[count / Kept::kSize].set(int(count % Kept::kSize), box);
          dst[count++] = end->index;
        }
        std::fill(dst + count, dst + room, -1);
      }
    });
  };
}

// Takes the best box that is left, and drops all that it suppresses.
void suppress_row(const Op& op, const Args& args, Thresholds thresholds, int64_t n, int64_t c) {
  const Tensor boxes(args, PS_ARG_SRC, op.boxes_desc), scores(args, PS_ARG_SRC_1, op.scores_desc);
  const auto box = [&](const Scored& each) {
    float values[4];
    for (int i = 0; i < 4; ++i) values[i] = float(boxes.at({n, each.index, i}));
    return Box::of(values, op.centered);
  };
  std::vector<Scored> left;
  for (int32_t i = 0; i < op.scores_desc.dims[2]; ++i) {
    const float score = float(scores.at({n, c, i}));
    if (thresholds.admits(score)) left.push_back({score, i});
  }
  for (int64_t rank = 0; rank < op.dst_desc.dims[2]; ++rank) {
    const Scored best = left.empty() ? Scored{0, -1} : *std::max_element(left.begin(), left.end());
    Tensor(args, PS_ARG_DST, op.dst_desc).set({n, c, rank}, int64_t{best.index});
    std::erase_if(left, [&](const Scored& each) {
      return each.index == best.index || thresholds.suppresses(box(best), box(each));
    });
  }
}

Runner reference(Request& request, const Kernels&) {
  Op& op = request.op<Op>();
  resolve_row_major({&op.boxes_desc, &op.scores_desc, &op.thresholds_desc, &op.dst_desc});
  return [op](const Args& args) {
    const Thresholds thresholds(op, args);
    for_each_in_box({}, collapsed(op.dst_desc, 2),
                    [&](const Index& at) { suppress_row(op, args, thresholds, at[0], at[1]); });
  };
}

const Registration kFamily({
    .kind = ps_non_max_suppression,
    .op_query = ps_query_non_max_suppression_d,
    .op_size = sizeof(Op),
    .reorderable =
        descs<Op, &Op::boxes_desc, &Op::scores_desc, &Op::thresholds_desc, &Op::dst_desc>,
    .data_types = {ps_f32},
    .check = check_op,
    .arguments = arguments,
    .describe = describe,
    .implementations = {{"heap", by_heap}},
    .reference = reference,
});

}  // namespace
}  // namespace primserve
