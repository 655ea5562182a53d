// Keeps a program out of reach of the compiler's rewrites that change more than rounding.
#pragma once

#include "ir/function.h"

namespace torchtpu::ir {

// The same Function with a fence wherever such a rewrite could match. A fence subtracts a 0 that comes from behind a
// barrier. That changes no value and fuses like any arithmetic, but no pattern matches across it.
// docs/xla.md lists the rewrites.
FunctionPtr fenced(const Function& function, bool for_tpu);

}  // namespace torchtpu::ir
