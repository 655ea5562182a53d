// Records a thread's calls on placeholders, to make one Function of them.
#pragma once

#include "engine/value.h"

namespace torchtpu::engine {

// While it lives, this thread's calls come here and not to a queue.
class Trace {
 public:
  Trace();
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  static Trace* current();

  // To be called before anything that a Function could not repeat, such as a host read or a random draw. Within a
  // trace it spoils the trace and raises.
  static void forbid();
  bool is_spoiled() const { return spoiled_; }

  ValuePtr placeholder(ir::Type type, c10::DeviceIndex device) const;
  ValueList record(c10::DeviceIndex device, Call call);

  // Whether a recorded call reads `value`.
  bool reads(const Value& value) const;

  // The recorded calls as one Function, with their scalars as constants.
  ir::FunctionPtr finish(const ValueList& inputs, const ValueList& outputs) const;

 private:
  Trace* outer_;
  std::vector<Call> calls_;
  bool spoiled_ = false;
};

// Gives `call` to this thread's trace if there is one, and else to the device's queue.
ValueList record(c10::DeviceIndex device, Call call);

}  // namespace torchtpu::engine
