// Records a thread's calls on placeholders, to make one Function of them.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "engine/routine.h"

namespace torchtpu::engine {

// While it lives, this thread's calls come here and not to a queue.
class Trace {
 public:
  // A graph is a whole compiled region. It may draw random numbers and issue collectives, and its ops keep their lines
  // and phases.
  enum class Kind : uint8_t { Op, Graph };
  explicit Trace(Kind kind = Kind::Op);
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  static Trace* current();

  // To be called before anything that a Function could not repeat, such as a host read or a random draw. Within a
  // trace it spoils the trace and raises.
  static void forbid();
  bool is_spoiled() const { return spoiled_; }
  Kind kind() const { return kind_; }

  ValuePtr placeholder(ir::Type type, c10::DeviceIndex device) const;
  ValueList record(c10::DeviceIndex device, Call&& call);

  // The next call is a collective.
  void expect_collective(const Issuer& issuer);

  // Whether a recorded call reads `value`.
  bool reads(const Value& value) const { return read_.count(&value) > 0; }

  // The recorded calls as one Function. Its slots are `scalars` and then those of the random draws. The calls' other
  // scalars become constants.
  ir::FunctionPtr finish(const ValueList& inputs, const ValueList& outputs, const ValueList& scalars = {}) const;

  // What must be recorded in place of a call of that Function, if it holds collectives. Otherwise null.
  std::shared_ptr<const Routine> routine(const ValueList& inputs, const ValueList& outputs,
                                         const ValueList& scalars) const;

 private:
  Trace* outer_;
  Kind kind_;
  Calls calls_;
  std::map<size_t, Issuer> issuers_;  // By the places of their calls.
  ska::flat_hash_set<const Value*> read_;
  bool spoiled_ = false;
};

// The collective for the call that this thread records next. A trace gets none, and takes no seat in the group.
std::shared_ptr<const Collective> issue(const Issuer& issuer);

// Gives `call` to this thread's trace if there is one, and else to the device's queue.
ValueList record(c10::DeviceIndex device, Call&& call);

}  // namespace torchtpu::engine
