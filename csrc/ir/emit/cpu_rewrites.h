// Rewrites the sums, products and functions that the CPU plugin would get wrong or compute too roughly.
#pragma once

#include "ir/function.h"

namespace torchtpu::ir {

FunctionPtr rewrite_for_cpu(const Function& function);

}  // namespace torchtpu::ir
