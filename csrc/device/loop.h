// Loops inside a program, for decompositions whose compile time must not grow with their trip count.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace torchtpu::device {

using Step = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;

// Applies `body` to `state` while `condition` gives true. Both are traced once, and may use no tensors but their
// arguments. They get their indices right by construction: checks within them are dropped.
std::vector<at::Tensor> while_loop(const Step& condition, const Step& body, const std::vector<at::Tensor>& state);

}  // namespace torchtpu::device
