// Carries the collectives of a program on the CPU plugin, on a thread of its own, while the program computes.
#pragma once

#include "engine/collective.h"

namespace torchtpu::engine {

// To be called before each launch with collectives, and not before the last such launch is done.
void carry_next(std::span<const Call* const> calls);

// Has the plugin call the carrier. It must come before such a program is compiled or loaded.
void start_carrier();

}  // namespace torchtpu::engine
