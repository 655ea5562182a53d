// XLA's CompileOptionsProto, written without a protobuf library.
#pragma once

#include <string>

namespace torchtpu::pjrt {

// The serialized options for a program that runs on any one device, with PyTorch's rounding and NaN rules.
std::string compile_options(bool for_cpu);

}  // namespace torchtpu::pjrt
