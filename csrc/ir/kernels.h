// Where a program may use more than plain StableHLO.
#pragma once

#include <atomic>

#include "ir/function.h"

namespace torchtpu::ir {

// Whether lowerings use loops over blocks, Pallas kernels and SparseCores. It is set before the first op.
inline std::atomic<bool> uses_kernels{true};

// Whether `node` reads, or adds to, enough rows of a large enough table for a SparseCore to pay.
bool suits_sparse_core(const Function& function, const Node& node);

}  // namespace torchtpu::ir
