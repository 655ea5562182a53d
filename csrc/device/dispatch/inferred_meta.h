// Asks the CPU's own code for a call's errors, dtypes, shapes and strides, without computing on its data.
#pragma once

#include "device/dispatch/implementation.h"

namespace torchtpu::device {

// Empty for an op that is neither pointwise nor structured.
lower::InferredMeta infer_meta(const Implementation& implementation, const Arguments& arguments);

// Whether an out= kernel of `implementation` is being called only by its shape function, and must do nothing.
bool is_probing(const Implementation& implementation);

}  // namespace torchtpu::device
