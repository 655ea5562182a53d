// The device's side of a rehearsal: tensors that were there before it lose nothing.
#pragma once

#include "device/runtime/scope.h"

namespace torchtpu::device {

// The queues must be empty at both.
void begin_rehearsal(bool has_data, Observer observer);
void end_rehearsal();

}  // namespace torchtpu::device
