// The engine of the process: a queue for each device, on the live backend or on a rehearsal. All that is global about
// it is wired together here, so that the folders below can be tested without a plugin.
#pragma once

#include "engine/backends/live.h"
#include "engine/backends/rehearsal.h"
#include "engine/schedule/queue.h"

namespace torchtpu::engine {

// These start the plugin if need be.
Queue& queue_of(c10::DeviceIndex device);
void for_each_queue(c10::function_ref<void(Queue&)> visit);

LiveBackend& live_backend();
Rehearsal& rehearsal();
ProgramCache& live_programs();

// The one that the queues are on. They must have been drained before it is changed.
Backend& current_backend();
void set_backend(Backend& backend);
inline bool is_rehearsing() { return &current_backend() == &rehearsal(); }

// Gives `call` to this thread's trace if there is one, and else to the device's queue.
ArrayList record(c10::DeviceIndex device, Call&& call);

// The collective for the call that this thread records next. A trace gets none, and uses up no id of the group.
std::shared_ptr<const Collective> issue(const CollectiveFactory& factory);

// Copies `data` before it returns. `strides` count elements; if empty, the array is row-major.
ArrayPtr upload(c10::DeviceIndex device, const ir::Type& type, const void* data, const ir::Dims& strides = {});

}  // namespace torchtpu::engine
