// Carries vmap and forward AD through the fused ops that PyTorch picks for the device and not for the CPU. It has no
// rules for those, so under a transform each runs as its plain form, in terms of ops that have.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

namespace torchtpu::device {

// Whether the tensor does, or one that torch.func has wrapped in it.
bool requires_grad_at_any_level(const at::Tensor& tensor);

// `plain` has the signature of the op `name`. What is not transformed goes to `autograd`, or to PyTorch's own formula.
void register_composite(const char* name, c10::KernelFunction plain, std::optional<c10::KernelFunction> autograd = {});

// The same for an op that autograd needs no help with.
void register_composite_for_vmap(const char* name, c10::KernelFunction plain);

}  // namespace torchtpu::device
