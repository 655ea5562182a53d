// One call of a memoised Function, on the operands of a signature.
#pragma once

#include "device/signature.h"
#include "engine/value.h"

namespace torchtpu::engine {
class Routine;
}

namespace torchtpu::device {

// Records the call and writes to the operands that it assigns. Gives a value for each output that has elements.
// A Function with collectives comes with its `routine`.
engine::ValueList call(const lower::Lowered& lowered, const Signature& signature, const char* name,
                       const engine::Routine* routine = nullptr);

// The same, with a new tensor for each output.
std::vector<at::Tensor> call_for_tensors(const lower::Lowered& lowered, const Signature& signature, const char* name,
                                         const engine::Routine* routine = nullptr);

}  // namespace torchtpu::device
