// Turns quantisation attributes into what the kernels apply around their epilogue.
#pragma once

#include "drivers/epilogue.h"

namespace primserve {

inline bool is_byte(const Desc& desc) { return desc.data_type == ps_s8 || desc.data_type == ps_u8; }

// Whether an argument has at most one scale and one zero point.
bool is_per_tensor(const Attributes& attr, int role);

// For an argument that is so.
Conversion conversion_of(const Args& args, int role, ps_data_type_t type);

class IntegerEpilogue {
 public:
  // Empty if the kernels cannot do it. With `by_rows`, src's parameters may vary from row to row.
  static std::optional<IntegerEpilogue> make(const Attributes& attr, const Desc& src,
                                             const Desc& bias, const Desc& dst, int col_axis,
                                             bool by_rows);

  // The epilogue points to the integers, so this stays where it is made.
  struct Bound {
    Bound(const IntegerEpilogue& plan, const Args& args);
    Bound(const Bound&) = delete;
    Integers integers;
    Epilogue epilogue;
  };

 private:
  EpiloguePlan floats_;
  Integers integers_ = {};
  bool has_integer_bias_ = false;
  std::vector<float> output_scales_;  // if there is one for each column
};

}  // namespace primserve
