// The table of kernels, of which there is one for each instruction set.
//
// Files in this folder are compiled once per instruction set, each time in its own namespace. They
// must not use an inline function or a template from outside it, the standard library's included:
// the linker keeps one copy of those, and might hand AVX-512 code to a baseline caller.
// Strides count elements, unless they are said to be in bytes.
#pragma once

#include "primserve.h"

namespace primserve {

// A row of values, or one value repeated.
struct Operand {
  const float* data;
  bool varies;
};

// An eltwise operation, or a binary one whose operand's row r begins at data + r * row_stride.
struct PostOpArgs {
  ps_alg_kind_t alg;
  float alpha;
  float beta;
  float scale;
  Operand operand;
  int64_t row_stride;
};

// Between floats and integers: value = scale * (integer - zero).
struct Conversion {
  ps_data_type_t type;
  float scale;
  int zero;
  bool rounds_down;
  bool by_reciprocal = false;  // quicker than dividing, and one more rounding
};

// For an s8 or u8 source. Before the epilogue, the sum of (source - zero point) * weight, plus the
// bias, is multiplied by the scales of its row and column. After it, the result is converted.
struct QuantParams {
  int flip;                    // 128 for s8, which an exclusive or with it turns into u8
  const uint8_t* zero_points;  // NULL for 0
  int64_t zero_point_stride;   // from row to row
  const int32_t* bias;
  const float* row_scales;
  int64_t row_scale_stride;
  Operand col_scales;
  bool stores_sums;  // as they are, in s32
  Conversion result;
  void* dst;  // in place of Output::data
  int64_t dst_stride;
};

// What turns accumulators into results, for an output seen as rows and columns.
struct Epilogue {
  // In registers: clamp(scale * (accumulator + bias) + addend_scale * addend).
  const float* bias;
  float scale;
  const float* scales;  // one for each column, if any
  bool adds_output;     // the addend is what the output holds
  const float* addend;
  int64_t addend_stride;
  float addend_scale;
  bool clamps;
  float low;
  float high;
  // Then on the stored block, while it is in L1. A bias that is not per column is a post-op too.
  int post_op_count;
  PostOpArgs post_ops[PS_MAX_POST_OPS + 1];
  bool is_quantized;
  QuantParams quant;
};

// Where a block of results goes. `row` and `col` place it among the epilogue's operands.
struct Output {
  float* data;
  int64_t stride;
  const Epilogue* epilogue;  // NULL stores the accumulators as they are
  int64_t row;
  int64_t col;
};

// A sum of this many products of 255 and -128 still fits in 32 bits.
constexpr int64_t kMaxInt8Depth = 65536;

// The int8 kernel finds each 4-channel K group of a row at an offset from the row's start, which is
// how a convolution reads its windows in place.
struct KGroups {
  const int32_t* offsets;
  int64_t run;  // this many groups at a time are adjacent
  // The groups outside [begin, end) are padding, and hold the zero point.
  int64_t begin;
  int64_t end;
};

// Blocks of quantised weights hold a multiple of this many. A whole block is one K group.
constexpr int kBlockUnit = 16;
// A block of the source in int8 takes this much more than its values.
constexpr int kSourceHeaderBytes = 12;

// One call of a GEMM micro-kernel: at most mr rows of C = A B. K consists of `taps` segments, which
// is how a convolution reads its input in place.
struct TileArgs {
  const void** a = nullptr;  // [taps][mr]: where each segment of each row begins
  int rows = 0;
  int taps = 1;
  int64_t kc = 0;            // the K groups in a segment
  const void* b = nullptr;   // panels of [taps * kc][nr] K groups
  int64_t panel_stride = 0;  // in bytes
  int64_t cols = 0;
  bool accumulate = false;  // continue the sums that the output holds
  Output out = {};
  // The weights that will be needed next. Each panel prefetches from this address plus its own
  // offset, moving on by `prefetch_step` bytes for each K group.
  uintptr_t prefetch = 0;
  int64_t prefetch_step = 0;
  KGroups k_groups = {};
  ps_weight_blocks_t blocks = {};
};

// No micro-kernel has more rows. Tables of row pointers are sized by it.
constexpr int kMaxMr = 8;

// A micro-kernel, with all that the GEMM driver needs to know of its operands.
struct GemmKernel {
  int mr, nr;            // the rows and columns of its tile
  int kr;                // the values in a K group
  int a_bytes, b_bytes;  // of one K group, in a row of A and in a column of B
  void (*run)(const TileArgs& args);
  ps_weight_blocks_t blocks = {};  // of block-quantised weights
};

// One of the two strides is 1.
struct Matrix {
  const float* data;
  int64_t row_stride;
  int64_t col_stride;
};

struct Tap {
  const void* src;
  const float* weights;
};

// Neighbouring output pixels, channels last, whose windows have the same taps inside the input.
struct WindowRun {
  const Tap* taps;  // of the first pixel
  int64_t tap_count;
  int64_t step;  // from one pixel's taps to the next one's
  int64_t pixels;
  int64_t channels;
  Output out;  // if its epilogue is quantised, the taps point to s8 or u8
};

// Winograd's F(4x4, 3x3) turns a tile of 6x6 inputs into 36 values, one in each of 36 planes.
constexpr int kWinogradOutputs = 4;
constexpr int kWinogradInputs = 6;
constexpr int kWinogradPlanes = kWinogradInputs * kWinogradInputs;

// `count` values at the same place in each plane.
struct Planes {
  float* data;
  int64_t stride;
  int64_t count;
};

// One step of a recurrent layer, for a block of samples and channels. Each sample has a record:
// its gates, `channels` apart, then what the cell keeps at `kept`, then its output at `hidden`.
// A record of gradients has the same layout.
struct Cells {
  ps_alg_kind_t kind;
  ps_alg_kind_t activation;
  bool reset_only;  // a GRU's reset gate is computed first, since a GEMM needs it
  int64_t rows;
  int64_t cols;
  int64_t stride;  // from one sample's record to the next one's
  int64_t step;    // from a sample's previous record to this one
  int64_t channels;
  int64_t kept;
  int64_t hidden;
  float scale;  // unless 0, outputs are rounded to values that a u8 with these parameters can hold
  float shift;
};

// An axis of `count` values, `stride` apart, in each of `cols` adjacent columns. With a stride of 1
// it is one contiguous row.
struct Axes {
  int64_t count;
  int64_t stride;
  int64_t cols;
};

// `count` rows of `cols` values.
struct RowBlock {
  float* data;
  int64_t stride;
  int count;
  int64_t cols;
};

// The tree kernel takes its walks in whole batches of this many.
constexpr int kTreeWalkBatch = 64;

// Walks from a root to a leaf, each through its own tree and for its own row.
struct TreeWalks {
  const ps_tree_node_t* nodes;
  uint32_t last_node;
  const int32_t* keys;  // of the features of a block of rows
  uint32_t last_feature;
  uint32_t first_tree;
  int64_t count;
  // For each walk: its tree, counted from the first, and where its row begins among the keys.
  const uint32_t* trees;
  const uint32_t* rows;
  // For each walk: the row of values and the first target, as its leaf gives them.
  uint32_t* leaves;
  uint32_t* targets;
};

// kSquaredDeviation measures from the values that the destination holds.
enum class Fold { kMax, kMin, kSum, kMean, kProduct, kSquaredDeviation };

struct Kernels {
  const char* isa;
  int lanes;

  GemmKernel gemm_f32;
  GemmKernel gemm_bf16;  // f32 times bf16
  GemmKernel gemm_int8;  // u8 times s8 in the format byte_panels, with one tap
  // f32 or int8 times block-quantised weights, with one tap. The blocks decide the sizes of a K
  // group, so WeightKind fills those in.
  GemmKernel gemm_blocks;
  GemmKernel gemm_blocks_int8;
  // Dequantises the B of a tile into dense panels for gemm_f32.
  void (*unpack_blocks)(const TileArgs& args, float* panels);
  // Makes `count` blocks of the A of gemm_blocks_int8.
  void (*quantize_blocks)(const ps_weight_blocks_t& blocks, const float* src, int64_t count,
                          char* dst);
  // y = alpha A x + beta y. A zero beta leaves y unread.
  void (*gemv)(Matrix a, int64_t rows, int64_t cols, const float* x, float alpha, float beta,
               float* y);
  // Of s8, u8 or s32. A NaN becomes the zero point.
  void (*from_integers)(const Conversion& how, const void* src, float* dst, int64_t count);
  void (*to_integers)(const Conversion& how, const float* src, void* dst, int64_t count);
  // dst = a + b, from u8 to s8 or u8. `how` has the conversions of dst, a and b.
  void (*add_int8)(const Conversion* how, const void* a, const void* b, void* dst, int64_t count);
  // Does `rounds` of the tile's arithmetic without touching memory. Returns the operations done.
  int64_t (*spin)(int64_t rounds);
  // `pixels` point to the tile's 36 inputs, of which channels from `first` on are read.
  void (*winograd_input)(const float* const* pixels, int64_t first, Planes out);
  // Whether the tile's first rows x cols outputs are safe from the inputs outside their own
  // windows.
  bool (*winograd_is_safe)(const float* const* pixels, int64_t channels, int rows, int cols);
  // Makes the six planes of one row of the tile, from nine taps that lie `tap_stride` apart.
  void (*winograd_weights)(const float* taps, int64_t tap_stride, int row, Planes out);
  // Writes the tile's first rows x cols pixels, in an image that is `width` pixels wide.
  void (*winograd_output)(Planes in, const Output& out, int64_t width, int rows, int cols);
  // Turns the sums in the gates into their activations, and makes the new states.
  void (*cells_forward)(const Cells& cells, float* records);
  // Turns the new states' gradients into those of the sums, and of the old states.
  void (*cells_backward)(const Cells& cells, const float* records, float* gradients);
  void (*depthwise)(const WindowRun& run);
  // As depthwise, but each tap has one weight for all channels.
  void (*weighted_taps)(const WindowRun& run);
  void (*pool_max)(const WindowRun& run);
  void (*pool_sum)(const WindowRun& run);
  // pool_max of one pixel, without an epilogue. `winners` get the weight of the first tap that won.
  void (*pool_winners)(const WindowRun& run, float* winners);
  void (*eltwise)(const PostOpArgs& op, const float* src, float* dst, int64_t count);
  // `saved` is src or dst, as the algorithm says. With an operand it is a PReLU of those slopes.
  void (*eltwise_backward)(const PostOpArgs& op, const float* saved, const float* diff_dst,
                           float* diff_src, int64_t count);
  // Also takes ps_eltwise_relu, whose slopes are then b.
  void (*binary)(ps_alg_kind_t alg, Operand a, Operand b, float* dst, int64_t count);
  // dst = (src - mean) * factor * scale + shift
  void (*standardize)(const float* src, Operand mean, float factor, Operand scale, Operand shift,
                      float* dst, int64_t count);
  void (*walk_trees)(const TreeWalks& walks);
  void (*reduce)(Fold fold, const float* src, float* dst, Axes axes);
  void (*softmax)(ps_alg_kind_t alg, const float* src, float* dst, Axes axes);
  void (*softmax_backward)(ps_alg_kind_t alg, const float* dst, const float* diff_dst,
                           float* diff_src, Axes axes);
  // Raises each row's peak to its largest score, turns the scores into e^(score - peak), and adds
  // those to its sum. `factors` get what the row's earlier weights must be multiplied by.
  void (*online_softmax)(RowBlock scores, float* peaks, float* sums, float* factors);
  void (*scale_rows)(RowBlock rows, const float* factors);
  // dst[c][r] = src[r][c], for any type of four bytes.
  void (*transpose)(const float* src, int64_t src_stride, float* dst, int64_t dst_stride,
                    int64_t rows, int64_t cols);
};

}  // namespace primserve
