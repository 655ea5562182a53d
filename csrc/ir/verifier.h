// The typing rule of each primitive. Some malformed programs abort XLA, so every node passes through here.
#pragma once

#include "ir/function.h"

namespace torchtpu::ir {

// The types of `node`'s results, given those of its operands. Raises if the node is malformed.
std::vector<Type> verify(const Node& node, const std::vector<Type>& operands);

}  // namespace torchtpu::ir
