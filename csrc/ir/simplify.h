// Local rewrites, applied to each node as it is built or inlined.
#pragma once

#include "ir/builder.h"

namespace torchtpu::ir {

// Values that equal the results of the verified `node` over `operands`, or none if no rewrite applies.
Values simplify(const Node& node, const Values& operands);

}  // namespace torchtpu::ir
