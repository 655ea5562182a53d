// Between tensors and the engine's values.
#pragma once

#include <ATen/core/Tensor.h>

#include "device/contents.h"

namespace torchtpu::device {

inline bool is_tpu(const at::TensorBase& tensor) { return tensor.defined() && tensor.is_privateuseone(); }

lower::Geometry geometry_of(const at::TensorBase& tensor);

// The same without gaps or overlap, with the dimensions in the same order.
lower::Geometry dense_geometry_of(const at::TensorBase& tensor);

// A tensor that holds `value`, or nothing yet.
at::Tensor new_tensor(c10::DeviceIndex device, const lower::Geometry& geometry, engine::ValuePtr value = nullptr);

// Where a tensor with elements lies. Raises if its storage has shrunk from under it.
struct Located {
  Contents& contents;
  View view;
};
Located locate(const at::TensorBase& tensor);

// The tensor's elements, with its lazy conjugation and negation applied. It must have some.
engine::ValuePtr read(const at::TensorBase& tensor);

// Writes `value`, cast and expanded as copy_ would.
void write(const at::TensorBase& tensor, engine::ValuePtr value);

}  // namespace torchtpu::device
