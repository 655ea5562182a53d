// Has a buffer that is overwritten part by part, as DDP's are at each step, made anew from those parts.
#pragma once

#include "ir/builder.h"

namespace torchtpu::ir {

// The CPU plugin copies the whole buffer between two updates that see it in different shapes. So if `x` is such a
// buffer, or comes from one by up to `depth` scalings and casts, this gives the same values from a concatenation.
// Otherwise it gives `x`.
Value refilled(Value x, int depth = 4);

}  // namespace torchtpu::ir
