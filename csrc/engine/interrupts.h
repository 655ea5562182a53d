// Lets the user's Ctrl-C end a long wait.
#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <chrono>

namespace torchtpu::engine {

// Raises if this thread has been interrupted. It may run the user's code, so no lock may be held.
inline std::atomic<void (*)()> check_interrupt{[] {}};

constexpr std::chrono::milliseconds kBetweenInterruptChecks{100};

// `is_over` waits for at most the time that it is given.
inline void wait_interruptibly(c10::function_ref<bool(std::chrono::milliseconds)> is_over) {
  while (!is_over(kBetweenInterruptChecks)) check_interrupt.load()();
}

}  // namespace torchtpu::engine
