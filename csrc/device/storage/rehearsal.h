// The device's side of a rehearsal: afterwards, tensors that were there before it have their data again.
#pragma once

#include "device/runtime/scope.h"

namespace torchtpu::device {

// The queues must be empty when either is called.
void begin_rehearsal(bool has_data, Observer observer);
void end_rehearsal();

}  // namespace torchtpu::device
