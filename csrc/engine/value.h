// Values, which are immutable arrays on a device, and the calls that compute them.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/intrusive_ptr.h>

#include <atomic>
#include <exception>

#include "ir/function.h"
#include "pjrt/client.h"

namespace torchtpu::engine {

class Trace;

// Pending until its call is launched; from then on it has a buffer, or the failure that kept it from one.
// Who holds a reference decides everything: an unreferenced result is not computed, and an unreferenced input is
// donated.
class Value : public c10::intrusive_ptr_target {
 public:
  Value(ir::Type type, c10::DeviceIndex device, const Trace* trace = nullptr)
      : type(std::move(type)), device(device), trace(trace) {}

  const ir::Type type;
  const c10::DeviceIndex device;
  const Trace* const trace;  // Set in a placeholder.

  // Notes that this value takes the place of `old` in a storage, and so is the best heir to its buffer.
  void replaces(const Value& old) { lineage_.store(old.lineage(), std::memory_order_relaxed); }
  uint64_t lineage() const { return lineage_.load(std::memory_order_relaxed); }

  // The rest belongs to the device's queue, under its lock.
  bool is_pending() const { return !buffer && !failure; }
  pjrt::Buffer buffer;
  std::exception_ptr failure;

  // A planner's notes, kept here because a hash map would cost more than the rest of planning.
  struct Notes {
    uint32_t mentions = 0;
    int32_t number = -1;
    bool needed = false;
  } notes;

 private:
  static inline std::atomic<uint64_t> next_lineage_{0};
  std::atomic<uint64_t> lineage_{next_lineage_.fetch_add(1, std::memory_order_relaxed)};
};

using ValuePtr = c10::intrusive_ptr<Value>;
using ValueList = c10::SmallVector<ValuePtr, 3>;

// Where a call came from, for errors.
struct Site {
  const char* op = "";
  std::shared_ptr<const std::string> line{};  // The user's; known only for calls that hold a check.
};

struct Call {
  ir::FunctionPtr function;
  ValueList inputs{};
  c10::SmallVector<uint64_t, 2> scalars{};  // The bits for each of the function's slots.
  Site site{};
  ValueList outputs{};
};

}  // namespace torchtpu::engine
