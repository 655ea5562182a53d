// The dense tensors that a sparse one is made of, in any of its layouts.
#pragma once

#include <ATen/core/Tensor.h>

namespace torchtpu::device {

bool is_sparse(const at::Tensor& tensor);

// A copy on the CPU. Raises if an index is out of range, for which the CPU's kernels would touch foreign memory.
at::Tensor sparse_to_host(const at::Tensor& tensor, const std::string& op);

// Gives `target` the shape and the contents of `source`. The views of its values see that if `keeps_values`.
void assign_sparse(const at::Tensor& target, const at::Tensor& source, bool keeps_values);

// It is the same object for as long as ops only write to it.
at::Tensor values_of(const at::Tensor& tensor);

}  // namespace torchtpu::device
