// Runs decompositions: on tracers, to make one Function, or else on the tensors themselves.
#pragma once

#include "device/dispatch/signature.h"

namespace torchtpu::device {

// Gives no Function if the decomposition reads values, draws random numbers, or writes to its arguments.
lower::Lowered trace_decomposition(const Implementation& implementation, const Arguments& arguments,
                                   const Signature& signature, const lower::InferredMeta& inferred);

// Gives fresh tensors.
std::vector<at::Tensor> run_decomposition(const Implementation& implementation, const Arguments& arguments);

// Whether this thread is inside the decomposition of `implementation`, which then cannot serve.
bool is_decomposing(const Implementation& implementation);

}  // namespace torchtpu::device
