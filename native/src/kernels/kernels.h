// The table of kernels, of which there is one for each instruction set.
//
// Files in this folder are compiled once per instruction set, each time in its own namespace. They
// must not use an inline function or a template from outside it, the standard library's included:
// the linker keeps one copy of those, and might hand AVX-512 code to a baseline caller.
// Strides count floats.
#pragma once

#include "primserve.h"

namespace primserve {

// A row of values, or one value repeated.
struct Operand {
  const float* data;
  bool varies;
};

// An eltwise step, or a binary one whose operand's row r begins at data + r * row_stride.
struct Step {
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
  bool by_reciprocal = false;  // quicker than a division, and as exact as a computed value is
};

// For a source of bytes. Before the epilogue, a sum of (byte - zero) * weight, plus the bias, is
// multiplied by the scales of its row and column. After it, the result is converted and stored.
struct Integers {
  int flip;              // 128 makes s8 bytes and zeros unsigned, by an exclusive or
  const uint8_t* zeros;  // NULL for 0
  int64_t zero_step;     // from row to row
  const int32_t* bias;
  const float* row_scales;
  int64_t scale_step;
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
  // Then on the stored block, while it is in L1. A bias that is not per column takes one step.
  int step_count;
  Step steps[PS_MAX_POST_OPS + 1];
  const Integers* integers;
};

// Where a block of results goes. `row` and `col` place it among the epilogue's operands.
struct Output {
  float* data;
  int64_t stride;
  const Epilogue* epilogue;  // NULL stores the accumulators as they are
  int64_t row;
  int64_t col;
};

// Where a row of bytes has each four that are one value of its sum. This is how a convolution of
// bytes reads its windows in place.
struct ByteGroups {
  const int32_t* offsets;
  int64_t run;  // so many at a time are adjacent
  // Those before `begin`, and from `end` on, hold only the zero point.
  int64_t begin = 0;
  int64_t end = 0;
};

// At most tile_rows rows of a matrix product. The sum runs over `taps` segments of `depth` values,
// which is how a convolution reads its input in place.
struct Strip {
  const float* const* a;  // [taps][tile_rows]: where each segment of each row begins
  int rows;
  int taps;
  int64_t depth;
  const float* b;  // panels of [taps * depth][tile_cols]
  int64_t panel_stride;
  int64_t cols;
  bool accumulate;  // continue the sums that the output holds
  Output out;
  // Weights that will be needed next. Each panel fetches ahead from this address plus its own
  // offset, moving on by `prefetch_step` bytes for each value of the sum.
  uintptr_t prefetch;
  int64_t prefetch_step;
  ByteGroups groups = {};  // for multiply_bytes
};

struct Tap {
  const float* src;
  const float* weights;
};

// Neighbouring output pixels, channels last, whose windows have the same taps inside the input.
struct WindowRun {
  const Tap* taps;  // of the first pixel
  int64_t tap_count;
  int64_t step;  // from one pixel's taps to the next one's
  int64_t pixels;
  int64_t channels;
  Output out;  // if its epilogue has integers, the taps point to bytes, and `step` counts those
};

// Winograd's F(4x4, 3x3) turns a tile of 6x6 inputs into 36 values, one in each of 36 planes.
constexpr int kWinogradOutputs = 4;
constexpr int kWinogradInputs = 6;
constexpr int kWinogradPlanes = kWinogradInputs * kWinogradInputs;

// The same stretch of each plane.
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
  bool reset_only;  // a GRU's reset gate is a stage of its own, with a product before the rest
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

// `count` values, `stride` apart, in each of `cols` adjacent columns. A stride of 1 is one row.
struct Lines {
  int64_t count;
  int64_t stride;
  int64_t cols;
};

// kSquaredDeviation measures from the values that the destination holds.
enum class Fold { kMax, kMin, kSum, kProduct, kSquaredDeviation };

struct Kernels {
  const char* isa;
  int lanes;
  int tile_rows;
  int tile_cols;
  int byte_tile_rows;
  void (*multiply)(const Strip& strip);
  // `b` holds bf16, and `panel_stride` counts those.
  void (*multiply_bf16)(const Strip& strip);
  // One tap, whose values are the strip's groups of four bytes. `b` holds byte_panels.
  void (*multiply_bytes)(const Strip& strip);
  // Of s8, u8 or s32. A NaN becomes the zero point.
  void (*from_integers)(const Conversion& how, const void* src, float* dst, int64_t count);
  void (*to_integers)(const Conversion& how, const float* src, void* dst, int64_t count);
  // dst = a + b, from u8 to s8 or u8. `how` has their conversions, in that order, with like scales.
  void (*add_bytes)(const Conversion* how, const void* a, const void* b, void* dst, int64_t count);
  // Does `rounds` of the tile's arithmetic without touching memory. Returns the operations done.
  int64_t (*spin)(int64_t rounds);
  // `pixels` point to the tile's 36 inputs, of which channels from `first` on are read.
  void (*winograd_input)(const float* const* pixels, int64_t first, Planes out);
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
  void (*blend)(const WindowRun& run);
  void (*pool_max)(const WindowRun& run);
  void (*pool_sum)(const WindowRun& run);
  // pool_max of one pixel, without an epilogue. `winners` get the weight of the first tap that won.
  void (*pool_winners)(const WindowRun& run, float* winners);
  void (*eltwise)(const Step& step, const float* src, float* dst, int64_t count);
  // `saved` is src or dst, as the algorithm says. A step with an operand is a ReLU of those slopes.
  void (*eltwise_backward)(const Step& step, const float* saved, const float* diff_dst,
                           float* diff_src, int64_t count);
  // Also takes ps_eltwise_relu, whose slopes are then b.
  void (*binary)(ps_alg_kind_t alg, Operand a, Operand b, float* dst, int64_t count);
  // dst = (src - mean) * factor * scale + shift
  void (*standardize)(const float* src, Operand mean, float factor, Operand scale, Operand shift,
                      float* dst, int64_t count);
  void (*reduce)(Fold fold, const float* src, float* dst, Lines lines);
  void (*softmax)(ps_alg_kind_t alg, const float* src, float* dst, Lines lines);
  void (*softmax_backward)(ps_alg_kind_t alg, const float* dst, const float* diff_dst,
                           float* diff_src, Lines lines);
  // dst[c][r] = src[r][c], for any type of four bytes.
  void (*transpose)(const float* src, int64_t src_stride, float* dst, int64_t dst_stride,
                    int64_t rows, int64_t cols);
};

}  // namespace primserve
