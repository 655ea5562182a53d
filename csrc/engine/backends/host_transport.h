// Carries out the collectives of a program on the CPU plugin, on a thread of its own, while the program computes.
#pragma once

#include "engine/calls/collective.h"

namespace torchtpu::engine {

// To be called before each launch with collectives, and not before the last such launch is done.
void expect_collectives(std::span<const Call* const> calls);

// Has the plugin call the host transport. It must come before such a program is compiled or loaded.
void start_host_transport();

}  // namespace torchtpu::engine
