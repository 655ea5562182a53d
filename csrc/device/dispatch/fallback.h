// Runs on the CPU what the device has no kernel for, and says so.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <map>

namespace torchtpu::device {

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack);

// How often each op has fallen back since the last reset.
std::map<std::string, int64_t> fallback_counts();
void reset_fallback_counts();

inline std::atomic<bool> fallback_is_error{false};

}  // namespace torchtpu::device
