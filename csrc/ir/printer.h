// Writes a Function as StableHLO text.
#pragma once

#include <string>

#include "ir/function.h"

namespace torchtpu::ir {

struct Printing {
  std::vector<int32_t> donations{};  // Where one is not negative, that input gives its buffer to this result.
  Dims devices{};                    // Those that run it together, if it has collectives.
  bool for_tpu = false;
  bool locates = false;  // Whether origins are printed, as locations.
};

// A module whose `main` is `function`, which must have no slots or checks left.
std::string print(const Function& function, const Printing& how = {});

}  // namespace torchtpu::ir
