// Sums, products and functions in the forms that the CPU plugin gets right.
#pragma once

#include "ir/function.h"

namespace torchtpu::ir {

FunctionPtr in_cpu_forms(const Function& function);

}  // namespace torchtpu::ir
