// One call of a memoised Function, on the operands of a signature.
#pragma once

#include "device/signature.h"
#include "engine/value.h"

namespace torchtpu::device {

// Records the call and writes to the operands that it assigns. Gives a value for each output that has elements.
engine::ValueList call(const lower::Lowered& lowered, const Signature& signature, const char* name);

// The same, with a new tensor for each output.
std::vector<at::Tensor> call_for_tensors(const lower::Lowered& lowered, const Signature& signature, const char* name);

}  // namespace torchtpu::device
