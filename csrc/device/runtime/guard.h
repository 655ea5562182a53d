// The current device, streams and events.
#pragma once

#include <c10/core/Device.h>

#include <optional>

namespace torchtpu::device {

constexpr size_t kMostDevices = 128;

c10::DeviceIndex current_device();

bool is_on_side_stream(c10::DeviceIndex device);

// The index that `device` names, which is the current one if it has none.
inline c10::DeviceIndex index_of(std::optional<c10::Device> device) {
  return device && device->has_index() ? device->index() : current_device();
}

}  // namespace torchtpu::device
