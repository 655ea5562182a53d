// Keeps matrices of a few very long rows, as FSDP makes of its buffers, out of programs.
#pragma once

#include "ir/builder.h"

namespace torchtpu::ir {

// The TPU compiler takes time in proportion to a row's length to reshape such a matrix: minutes for a large weight.
constexpr int64_t kLongRow = 1 << 15;

// So a row is folded to this width, or to a divisor of it.
constexpr int64_t kLanes = 128;

// If `node` joins or casts such matrices, which are only reshapes, the same with the rows folded. Else an undefined
// value.
Value fold_long_rows(const Node& node, const Values& operands);

}  // namespace torchtpu::ir
