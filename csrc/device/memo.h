// Calls of the small Functions that move data between storages and ops.
#pragma once

#include <c10/util/FunctionRef.h>

#include <source_location>

#include "engine/value.h"

namespace torchtpu::device {

// Records a call of the Function that `make` gives, and gives its result. `make` runs only for a `key` that is new
// to `caller`: each caller builds its keys in its own way, so equal keys of two callers say nothing. `purpose` names
// the call to the user. Slots beyond `scalars` get 0.
engine::ValuePtr call_helper(c10::DeviceIndex device, const char* purpose, ir::Hash key,
                             c10::function_ref<ir::FunctionPtr()> make, engine::ValueList inputs,
                             c10::SmallVector<uint64_t, 2> scalars = {},
                             std::source_location caller = std::source_location::current());

}  // namespace torchtpu::device
