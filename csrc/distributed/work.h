// What the backend's calls give back.
#pragma once

#include "distributed/channel.h"

namespace torchtpu::distributed {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// As on CUDA, `wait()` and the future only order later ops after the collective, which the queue does anyway.
// `is_completed()` and a wait with a timeout ask the device.
WorkPtr work_on_device(c10::DeviceIndex device, Request request, std::vector<at::Tensor> results);

// Its wait blocks the host until all ranks have come and this rank's devices are idle.
WorkPtr work_of_barrier(HostCollective collective);

// Waits for each of `parts` in turn.
WorkPtr work_of_all(std::vector<WorkPtr> parts);

}  // namespace torchtpu::distributed
