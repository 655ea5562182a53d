// Host arrays as device buffers.
#pragma once

#include "engine/value.h"

namespace torchtpu::engine {

// Copies `data` before it returns. `strides` count elements; if empty, the array is row-major.
pjrt::Buffer upload_buffer(c10::DeviceIndex device, const ir::Type& type, const void* data, ir::Dims strides = {});
ValuePtr upload(c10::DeviceIndex device, const ir::Type& type, const void* data, const ir::Dims& strides = {});

// Raises `error` as the exception that PyTorch has for it.
[[noreturn]] void raise(const std::exception& error, const std::string& context);

}  // namespace torchtpu::engine
