// Has collectives move arrays in their own shapes.
#pragma once

#include "ir/function.h"

namespace torchtpu::ir {

// DDP and FSDP flatten many arrays into one buffer, send that, and cut it up again. On a TPU each of those moves is a
// copy into another tiling, so this gives each array a collective of its own, and joins only the small ones.
FunctionPtr unpack_collectives(const Function& function);

}  // namespace torchtpu::ir
