// A device's pending calls, and the rules for where they are cut into programs.
#pragma once

#include <deque>
#include <mutex>

#include "engine/launch.h"

namespace torchtpu::engine {

// The part of a training step that an op belongs to. Only an op that autograd records counts as Forward.
enum class Phase : uint8_t { Forward, Backward, Other };

// Any thread may use a queue. It never calls Python, so it needs no GIL and cannot wait for it.
class Queue {
 public:
  static Queue& of(c10::DeviceIndex device);

  // Appends `call` and gives its pending outputs.
  ValueList record(Call call);

  // Asks for a cut before the next op. By then the step's dead gradients and activations have been dropped.
  void set_step_ended(bool ended) { cut_due_ = ended; }

  // To be called before each op. Cuts if a step has ended, if a forward pass follows a backward pass, as it does when
  // gradients accumulate, or if the queue has grown long.
  void begin_op(Phase phase);

  // Launches all that is pending, without waiting.
  void flush();

  // Flushes, and gives the latest launch that may still be running, or null.
  std::shared_ptr<const Launch> fence();

  // Waits for all that is pending, and raises the first error that has not been raised yet.
  void synchronize();

  // Waits for what is running, and launches nothing.
  void drain();

  // Copies `value` to `host`, row-major. Raises as `synchronize` does.
  void download(const ValuePtr& value, std::span<std::byte> host);

  ValuePtr copy_to(const ValuePtr& value, c10::DeviceIndex device);

 private:
  explicit Queue(c10::DeviceIndex device) : device_(device) {}

  // These need the lock.
  void launch_for(const Value& value);  // Unless it is computed and no check is pending.
  void launch_all();
  void launch_loop();
  void launch_prefix(size_t count);
  void launch(std::span<Call> run);
  void fail(const Call& call, const std::exception& error);
  void reap();

  void wait_and_raise(std::unique_lock<std::mutex> lock);

  static constexpr size_t kFirstLook = 1024;

  const c10::DeviceIndex device_;
  std::mutex mutex_;
  std::vector<Call> calls_;
  std::deque<std::shared_ptr<const Launch>> running_;
  std::exception_ptr unraised_;
  std::atomic<bool> cut_due_{false};
  std::atomic<bool> look_due_{false};
  std::atomic<bool> holds_backward_{false};
  size_t next_look_ = kFirstLook;  // The length at which to look for a loop.
};

}  // namespace torchtpu::engine
