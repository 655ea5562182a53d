// Copies between the host and devices.
#pragma once

#include <ATen/core/Tensor.h>

namespace torchtpu::device {

// A CPU tensor of the same values, which may be a view with any strides.
at::Tensor to_host(const at::Tensor& tensor);

}  // namespace torchtpu::device
