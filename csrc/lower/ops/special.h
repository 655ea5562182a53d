// The special functions that other families build on.
#pragma once

#include "ir/ops.h"

namespace torchtpu::lower {

ir::Value error_function(ir::Value x);

}  // namespace torchtpu::lower
