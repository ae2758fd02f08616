// The plain reference of the recurrent layers.
#pragma once

#include "primitives/selection.h"

namespace primserve {

// The request's layouts must be resolved.
Runner rnn_reference(Request& request);

}  // namespace primserve
