// Whether a backward op is being called by autograd's own formula.
#pragma once

#include <string_view>

namespace torchtpu::device {

// `op` is a name such as "max_pool2d_with_indices_backward".
bool is_in_formula_of(std::string_view op);

// Set while a compiled graph is traced whose backward ops all come from those formulas.
inline thread_local bool replays_formulas = false;

}  // namespace torchtpu::device
