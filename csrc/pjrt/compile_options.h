// XLA's CompileOptionsProto, written without a protobuf library.
#pragma once

#include <string>
#include <string_view>

namespace torchtpu::pjrt {

// The serialized options, with PyTorch's rounding and NaN rules. A program runs on any one device, unless its first
// line has the attribute `torchtpu.devices`, which lists the ids of those that run it together.
std::string compile_options(bool for_cpu, std::string_view program, std::string_view device_kind = {});

// All the options that `program` may be compiled with on some kind of device, beyond those for no kind.
std::string options_by_kind(std::string_view program);

}  // namespace torchtpu::pjrt
