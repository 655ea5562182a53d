// A device's pending calls, and the rules for where they are cut into programs.
#pragma once

#include "engine/executor.h"

namespace torchtpu::engine {

// Any thread may use a queue. It never calls Python, so it needs no GIL and cannot wait for it.
class Queue {
 public:
  static Queue& of(c10::DeviceIndex device);

  // Appends `call` and gives its pending outputs.
  ValueList record(Call&& call);

  // An optimizer's step begins. What it makes out of nothing in its `first` step is its state, and is launched apart,
  // so that the first step is the same program as the later ones.
  void begin_step(bool first);

  // Asks for a cut before the next op. By then the step's dead gradients and activations have been dropped.
  void end_step();

  // Makes the next op a launch of its own, unless it belongs to a training step. To be called within that op.
  void isolate_op();

  // Batches that pile up behind pending calls ask for a cut too.
  void note_upload(int64_t bytes);

  // To be called before each op. Cuts if that was asked for, if a forward pass follows a backward pass, as it does
  // when gradients accumulate, or if the queue has grown long.
  void begin_op(Phase phase);

  // Launches all that is pending, without waiting.
  void flush();

  // Flushes, and gives the latest launch that may still be running, or null.
  std::shared_ptr<const Launch> fence();

  // Waits for all that is pending, and raises the first error that has not been raised yet.
  void synchronize();

  // Wait until what has been flushed is launched, or is done. They flush nothing.
  void catch_up();
  void drain();

  // Copies `value` to `host`, row-major. Raises as `synchronize` does.
  void download(const ValuePtr& value, std::span<std::byte> host);

  ValuePtr copy_to(const ValuePtr& value, c10::DeviceIndex device);

 private:
  explicit Queue(c10::DeviceIndex device) : device_(device), executor_(device) {}
  static void advance_all();

  // These need the lock.
  void launch_for(const Value& value);  // Unless it is computed and no check is pending.
  void launch_all(bool is_read = false, const Value* wanted = nullptr);
  void launch_initializers();
  void launch_loop();
  void recall(const Value* wanted);
  Calls take(size_t count);
  void wait_for(const Value& value, std::unique_lock<std::mutex>& lock);

  static constexpr size_t kFirstLook = 1024;

  const c10::DeviceIndex device_;
  std::mutex mutex_;
  Calls calls_;
  Executor executor_;
  ValueList losses_;      // The latest scalars of a forward pass.
  int64_t uploaded_ = 0;  // The bytes since the first pending call.
  std::atomic<bool> creates_state_{false};
  std::atomic<bool> cut_due_{false};
  std::atomic<bool> look_due_{false};
  std::atomic<bool> holds_backward_{false};
  size_t next_look_ = kFirstLook;  // The length at which to look for a loop.
};

}  // namespace torchtpu::engine
