// The plain reference of the recurrent layers.
#pragma once

#include "core/primitive.h"

namespace primserve {

// The request's layouts must be settled.
Runner rnn_reference(Request& request);

}  // namespace primserve
