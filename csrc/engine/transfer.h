// Host arrays as device buffers.
#pragma once

#include <mutex>
#include <span>

#include "engine/value.h"

namespace torchtpu::engine {

// Copies `data` before it returns. `strides` count elements; if empty, the array is row-major.
pjrt::Buffer upload_buffer(c10::DeviceIndex device, const ir::Type& type, const void* data, ir::Dims strides = {});
ValuePtr upload(c10::DeviceIndex device, const ir::Type& type, const void* data, const ir::Dims& strides = {});

// Copies a value that has a buffer to `host`, row-major, after releasing its queue's `lock`.
void download(const Value& value, std::span<std::byte> host, std::unique_lock<std::mutex>& lock);

// Gives `value` a buffer of `padded_shape`, or without one an exact buffer. A program for that would be compiled for
// each true shape, so it goes by way of the host. It needs the queue's lock.
void repad(Value& value, const ir::Dims& padded_shape);

bool is_out_of_memory(const std::exception& error);

// Raises `error` as the exception that PyTorch has for it.
[[noreturn]] void raise(c10::DeviceIndex device, const std::exception& error, const std::string& context,
                        const std::string& details = "");

}  // namespace torchtpu::engine
