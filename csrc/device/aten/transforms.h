// Carries vmap and forward AD through the fused ops that PyTorch picks for the device and not for the CPU. It has no
// rules for those, so under a transform each runs as its composite, in terms of plain ops that have rules.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

namespace torchtpu::device {

// Whether the tensor does, or one that torch.func has wrapped in it.
bool requires_grad_at_any_level(const at::Tensor& tensor);

// `composite` has the signature of the op `name`. Outside a transform the op goes to `autograd`, or else to PyTorch's
// own derivative formula.
void register_composite(const char* name, c10::KernelFunction composite,
                        std::optional<c10::KernelFunction> autograd = {});

// The same for an op that autograd needs no help with.
void register_composite_for_vmap(const char* name, c10::KernelFunction composite);

}  // namespace torchtpu::device
