// Host arrays as device buffers.
#pragma once

#include "engine/value.h"

namespace torchtpu::engine {

// Copies `data` before it returns. `strides` count elements; if empty, the array is row-major.
pjrt::Buffer upload_buffer(c10::DeviceIndex device, const ir::Type& type, const void* data, ir::Dims strides = {});
ValuePtr upload(c10::DeviceIndex device, const ir::Type& type, const void* data, const ir::Dims& strides = {});

bool is_out_of_memory(const std::exception& error);

// Raises `error` as the exception that PyTorch has for it.
[[noreturn]] void raise(c10::DeviceIndex device, const std::exception& error, const std::string& context);

}  // namespace torchtpu::engine
