// Gives the dispatcher a kernel for each lowering and decomposition, in the functional, in-place and out= variants.
#pragma once

#include "device/dispatch/implementation.h"

namespace torchtpu::device {

// "aten::_index_put_impl_" is "index_put" to its users.
std::string familiar_name(const c10::OperatorHandle& op);

// Not done at import, so that `import torch` stays as quick as it was.
void register_lowerings();

// Does nothing if the op has a kernel for the device already.
void register_decomposition(const c10::OperatorHandle& op, Decomposition decomposition);

}  // namespace torchtpu::device
