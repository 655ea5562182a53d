// Values, which are immutable arrays on a device, and the calls that compute them.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/intrusive_ptr.h>

#include <atomic>
#include <thread>

#include "engine/recycled.h"
#include "engine/taint.h"
#include "ir/function.h"
#include "pjrt/client.h"

namespace torchtpu::engine {

class Trace;
struct Collective;

// Who holds a reference decides everything: an unreferenced result is not computed, and an unreferenced input is
// donated.
class Value : public c10::intrusive_ptr_target, public Recycled<Value> {
 public:
  Value(ir::Type type, c10::DeviceIndex device, const Trace* trace = nullptr)
      : type(std::move(type)), device(device), trace(trace) {}
  ~Value() override;

  const ir::Type type;
  const c10::DeviceIndex device;
  const Trace* const trace;  // Set in a value that stands for an input or a result of a trace.

  // Notes that this value takes the place of `old` in a storage, and so is the best heir to its buffer.
  void replaces(const Value& old) { lineage_.store(old.lineage(), std::memory_order_relaxed); }
  uint64_t lineage() const { return lineage_.load(std::memory_order_relaxed); }

  // The rest belongs to the device's queue, under its lock.
  enum class Stage : uint8_t {
    Pending,   // Its call is in the queue.
    Deferred,  // Its call was set aside, and runs only if something asks for the value.
    Held,      // Its call waits for other ranks, or behind one that does.
    Launched,  // It has a buffer or is lost, or gets one when its program has been compiled.
  } stage = Stage::Pending;
  bool is_placeholder = false;  // Made up by a rehearsal. It need not have a buffer.
  pjrt::Buffer buffer;
  ir::Dims padded_shape;  // That of the buffer, if it is larger than the value.
  // Null if it is surely valid, or not launched yet. That of a deferred value says why it found no room.
  VerdictPtr verdict;
  uint32_t result = 0;  // Its number in the verdict.

  Taint taint() const { return verdict ? verdict->taint(result) : nullptr; }
  bool is_lost() const { return verdict && verdict->is_lost; }

  // Gives the value its buffer, and counts it as resident. `op` made it.
  void settle(pjrt::Buffer data, const char* op);
  bool is_resident() const { return is_resident_; }

  // References that do not keep the buffer from being donated, because their holders are done with it by then.
  uint32_t transient_references = 0;

  // A planner's notes, kept here because a hash map would cost more than the rest of planning.
  struct Notes {
    uint32_t mentions = 0;
    int32_t number = -1;
    bool needed = false;
  } notes;

 private:
  static inline std::atomic<uint64_t> next_lineage_{0};
  std::atomic<uint64_t> lineage_{next_lineage_.fetch_add(1, std::memory_order_relaxed)};
  bool is_resident_ = false;
};

using ValuePtr = c10::intrusive_ptr<Value>;
using ValueList = c10::SmallVector<ValuePtr, 3>;

// The bytes of the values that have been settled on `device` and still live.
int64_t resident_bytes(c10::DeviceIndex device);

// Lines for an out-of-memory error: how full `device` is, and its largest values.
std::string describe_residents(c10::DeviceIndex device);

// The part of a training step that an op belongs to. Only an op that autograd records counts as Forward; one that it
// records during a backward pass, as activation checkpointing does, is Recompute.
enum class Phase : uint8_t { Other, Forward, Backward, Recompute };

// A place in the user's code. Its texts are interned.
struct Place {
  const char* line = nullptr;    // "train.py:41"
  const char* module = nullptr;  // The class of the innermost module that is running.
};

// The profiler's numbers for the op and the named range that a thread is in.
struct Cause {
  int32_t op = 0;
  int32_t range = 0;
};

// Where a call came from, for errors and reports.
struct Site {
  const char* op = "";
  Place place{};
  Cause cause{};
  ir::Origin origin{};        // Known only in a rehearsal.
  std::thread::id watcher{};  // The thread that waits for it, in Debug mode.
};

// Such as "add() at train.py:41".
std::string describe(const Site& site);

struct Call {
  ir::FunctionPtr function;
  ValueList inputs{};
  c10::SmallVector<uint64_t, 2> scalars{};  // The bits for each of the function's slots.
  Site site{};
  ValueList outputs{};
  std::shared_ptr<const Collective> collective{};  // Set if the Function is one collective.
  Phase phase = Phase::Other;
  bool touches_weights = false;
  bool ignores_checks = false;  // They have been made already, or would be made on placeholders.
  bool is_excused = false;      // The user has seen it run out of memory.
  Window window{};              // Set if it reads or writes a view, and touches no other bytes.

  bool must_check() const { return !ignores_checks && !function->checks().empty(); }
};

using Calls = std::vector<Call>;

// What the calls that this thread records have in common, set for each op.
struct Setting {
  Phase phase = Phase::Other;
  ir::Origin origin{};
  Place place{};  // If set, it stands for where the interpreter is.
};
Setting& setting();

}  // namespace torchtpu::engine
