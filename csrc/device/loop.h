// Loops inside a program, for decompositions whose compile time must not grow with their trip count.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace torchtpu::device {

using Step = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;

// Applies `body` to `state` while `condition` gives true. Both are traced once, and may use no tensors but their
// arguments. A loop that gets its indices right by construction can do without `checks`.
std::vector<at::Tensor> while_loop(const Step& condition, const Step& body, const std::vector<at::Tensor>& state,
                                   bool checks);

}  // namespace torchtpu::device
