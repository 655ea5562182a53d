// An array: the immutable value of a tensor on a device, computed or still to be.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/intrusive_ptr.h>

#include <atomic>

#include "engine/base/backend.h"
#include "engine/base/free_list.h"
#include "engine/base/taint.h"
#include "ir/function.h"

namespace torchtpu::engine {

class Trace;

// References decide what a program does: an unreferenced result is not computed, and an unreferenced input is donated.
class Array : public c10::intrusive_ptr_target, public FreeListed<Array> {
 public:
  Array(ir::Type type, c10::DeviceIndex device, const Trace* trace = nullptr)
      : type(std::move(type)), device(device), trace(trace) {}
  ~Array() override;

  const ir::Type type;
  const c10::DeviceIndex device;
  const Trace* const trace;  // Set in a tracer, which stands for an input or a result of that trace.

  // Scratch that this array replaces `old` in a storage, and so is the first choice for its donated buffer. Successive
  // arrays of one tensor share a number, their lineage.
  void replaces(const Array& old) { lineage_.store(old.lineage(), std::memory_order_relaxed); }
  uint64_t lineage() const { return lineage_.load(std::memory_order_relaxed); }

  // The rest belongs to the device's queue, under its lock.
  enum class Stage : uint8_t {
    Pending,    // Its call is in the queue.
    AtGate,     // Its call waits for other ranks, or behind one that does.
    Submitted,  // Its call is with the executor. Once that is launched, it has a buffer or is lost.
    Suspended,  // Its call was set aside, and runs only if something asks for the array.
  } stage = Stage::Pending;
  bool is_placeholder = false;  // Made up by a rehearsal. It need not have a buffer.
  BufferPtr buffer;
  ir::Dims padded_shape;  // That of the buffer, if it is larger than the array.
  // Null if it is surely valid, or not launched yet. In a suspended array it holds the out-of-memory error, if any.
  ValidityPtr validity;
  uint32_t result = 0;  // Its index among the results that `validity` covers.

  Taint taint() const { return validity ? validity->taint(result) : nullptr; }
  bool is_lost() const { return validity && validity->is_lost; }

  // Gives the array its buffer, and counts it as resident. `op` made it.
  void set_buffer(BufferPtr data, const char* op);
  bool is_resident() const { return is_resident_; }

  // References that do not keep the buffer from being donated, because their holders are done with it by then.
  uint32_t transient_references = 0;

  // Scratch space for whoever walks a list of calls. A hash map would cost more than all the rest of planning.
  struct Scratch {
    uint32_t mentions = 0;
    int32_t number = -1;
    bool is_marked = false;
  } scratch;

 private:
  static inline std::atomic<uint64_t> next_lineage_{0};
  std::atomic<uint64_t> lineage_{next_lineage_.fetch_add(1, std::memory_order_relaxed)};
  bool is_resident_ = false;
};

using ArrayPtr = c10::intrusive_ptr<Array>;
using ArrayList = c10::SmallVector<ArrayPtr, 3>;

// The bytes of the arrays on `device` that have been given a buffer and still live.
int64_t resident_bytes(c10::DeviceIndex device);

// Lines for an out-of-memory error: how full `device` is, and its largest arrays.
std::string describe_residents(c10::DeviceIndex device, int64_t capacity);

}  // namespace torchtpu::engine
