// Errors that are found after their ops have returned, and the list of those that the user has yet to see.
#pragma once

#include <c10/core/Device.h>

#include <atomic>
#include <exception>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <vector>

namespace torchtpu::engine {

struct Failure {
  enum class Kind : uint8_t { Runtime, Index, LinAlg, Memory, Distributed };  // The exception that it is raised as.
  Kind kind = Kind::Runtime;
  std::string message;
  c10::DeviceIndex device = 0;
  std::thread::id waiting_thread{};  // The thread that waits for the op, in Debug mode.
  int64_t step = 0;                  // How many steps had ended when the op was launched.
  bool is_assertion = false;         // Its op has no results, so no read will raise it.
  bool is_relayed = false;           // It comes from another rank.
  mutable std::atomic<bool> is_seen{false};
};
using FailurePtr = std::shared_ptr<const Failure>;

// Has the kind and the message of `error`, which is a c10::Error.
std::shared_ptr<Failure> failure_from(const std::exception_ptr& error);

// Lists `failure` until it has been raised.
void add_unseen(FailurePtr failure);

// A listed failure that says `message`, or null.
FailurePtr find_unseen(const std::string& message);

// Raises one exception that tells of all `failures`, which then count as seen.
[[noreturn]] void raise(std::span<const FailurePtr> failures);

// Raises the unseen failures of `device`, if it has any: all of them, or those that this thread watches for.
void raise_unseen(c10::DeviceIndex device);
void raise_for_this_thread(c10::DeviceIndex device);

// Likewise for the failed assertions of all devices.
void raise_unseen_assertions();

// Posts one warning for each unseen failure. Unless it is to be `at_once`, the failure's reader gets some time first.
void warn_of_unseen(bool at_once);

// Tells of all unseen failures, which then count as seen. Empty if there are none.
std::string take_unseen();

}  // namespace torchtpu::engine
