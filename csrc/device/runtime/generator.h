// Random generators. The state is a seed and an offset, 16 bytes like CUDA's, and each random op advances the offset.
#pragma once

#include <ATen/core/Generator.h>

namespace torchtpu::device {

at::Generator new_generator(c10::DeviceIndex device);
const at::Generator& default_generator(c10::DeviceIndex device);

struct Draw {
  uint64_t seed, offset;
};

// The state for one random op, from `generator` or else the device's own.
Draw draw(const std::optional<at::Generator>& generator, c10::DeviceIndex device);

}  // namespace torchtpu::device
