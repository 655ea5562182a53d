// The device's side of a rehearsal: tensors that were there before it lose nothing.
#pragma once

namespace torchtpu::device {

// The queues must be empty at both.
void begin_rehearsal(bool has_data);
void end_rehearsal();

}  // namespace torchtpu::device
