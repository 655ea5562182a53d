// Functions that are traced from code on tensors, for loops and kernels to hold.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "engine/calls/array.h"

namespace torchtpu::device {

// It may use no tensors but its arguments.
using TensorFunction = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;

std::vector<ir::Type> types_of(const std::vector<at::Tensor>& tensors);

// Tensors without elements have no arrays, and so are left out by one and put back by the other.
engine::ArrayList arrays_of(const std::vector<at::Tensor>& tensors);
std::vector<at::Tensor> tensors_of(c10::DeviceIndex device, const std::vector<ir::Type>& types,
                                   const engine::ArrayList& arrays);

// Gives null if `code` does something that a Function could not repeat.
ir::FunctionPtr trace_function(const TensorFunction& code, c10::DeviceIndex device, const std::vector<ir::Type>& types);

}  // namespace torchtpu::device
