// Counts a Function's arithmetic.
#pragma once

#include "ir/function.h"

namespace torchtpu::ir {

// That of its products and convolutions, outside loops and kernels.
int64_t flops_of(const Function& function);

}  // namespace torchtpu::ir
