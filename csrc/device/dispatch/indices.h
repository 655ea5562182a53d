// Converts the indices of x[...] to what lowerings take.
#pragma once

#include <ATen/core/ivalue.h>

namespace torchtpu::device {

// Moves CPU indices to the device, and turns each mask into coordinates, which reads its count back. With `keep_mask`,
// a mask that is the only index stays as it is.
c10::IValue device_indices(const at::Tensor& indexed, const c10::IValue& indices, bool keep_mask);

}  // namespace torchtpu::device
