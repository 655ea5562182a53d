// Writes a Function as StableHLO text.
#pragma once

#include <string>

#include "ir/function.h"

namespace torchtpu::ir {

// A module whose `main` is `function`, which must have no slots or checks left. Where `donations[i]` is not
// negative, input i gives its buffer to the result of that number. With `locate`, origins are printed as locations.
std::string print(const Function& function, const std::vector<int32_t>& donations = {}, bool locate = false);

}  // namespace torchtpu::ir
