// Loops inside a program, for decompositions whose compile time must not grow with their trip count.
#pragma once

#include "device/capture/tensor_function.h"

namespace torchtpu::device {

// Applies `body` to `state` while `condition` gives true. Both are traced once. A loop that gets its indices right by
// construction can do without `checks`.
std::vector<at::Tensor> while_loop(const TensorFunction& condition, const TensorFunction& body,
                                   const std::vector<at::Tensor>& state, bool checks);

}  // namespace torchtpu::device
