// Undoes the flattening of a batch into the rows of a matrix, which PyTorch does around every linear layer.
#pragma once

#include "ir/builder.h"

namespace torchtpu::ir {

// A reshape pins the layouts on both of its sides, which costs a TPU copies around attention. So an op on flattened
// operands becomes the same op on the unflattened ones, with the reshape after it, where the next one cancels it.
// Gives an undefined value if `node` is no such op.
Value unflatten(const Node& node, const Values& operands);

}  // namespace torchtpu::ir
