// What is valid StableHLO, and runs on the CPU plugin, but is refused by the TPU compiler.
#pragma once

#include "ir/function.h"

namespace torchtpu::ir {

// A TPU emulates 64-bit types, but not in Fourier transforms, nor int64 in products and convolutions.
bool compiles_for_tpu(const Function& function);

}  // namespace torchtpu::ir
