// Sums, products and functions in the forms that the CPU plugin gets right.
#pragma once

#include "ir/function.h"

namespace torchtpu::ir {

FunctionPtr rewrite_for_cpu(const Function& function);

}  // namespace torchtpu::ir
