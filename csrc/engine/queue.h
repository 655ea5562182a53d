// A device's pending calls, and the rules for where they are cut into programs.
#pragma once

#include "engine/gate.h"

namespace torchtpu::engine {

// Any thread may use a queue. It never calls Python under its lock, so it needs no GIL and cannot wait for it.
class Queue {
 public:
  static Queue& of(c10::DeviceIndex device);
  static void for_each(c10::function_ref<void(Queue&)> visit);

  // Appends `call` and gives its pending outputs.
  ValueList record(Call&& call);

  // An optimizer's step begins. What it makes out of nothing in its `first` step is its state, and is launched apart,
  // so that the first step is the same program as the later ones.
  void begin_step(bool first);

  // Asks for a cut before the next op. By then the step's dead gradients and activations have been dropped.
  void end_step(const char* line);

  // Makes the next op a launch of its own, unless it belongs to a training step. To be called within that op.
  void isolate_op();

  // Batches that pile up behind pending calls ask for a cut too.
  void note_upload(int64_t bytes);

  // To be called before each op. Cuts if that was asked for, if a forward pass follows a backward pass, as it does
  // when gradients accumulate, or if the queue has grown long. Waits if the compiler is far behind.
  void begin_op(Phase phase);

  // Launches all that is pending, without waiting. `why` completes "a cut for".
  void flush(const char* why);

  // Makes the cut that has been asked for, if any.
  void flush_if_due();

  // Flushes, and has `callback` called from some thread once all is done.
  void when_done(std::function<void()> callback);

  // Flushes, and tells whether all is done.
  bool is_done();

  // A host that keeps asking whether work is done counts as waiting for it.
  void note_poll();

  // Waits for all that is pending, or for all that needs no other rank. Raises the failures not seen yet.
  void synchronize(bool with_collectives = true);

  // For Debug mode: waits for all that needs no other rank, and raises the failures of this thread's ops.
  void complete_op();

  // For the exit: launches the pending checks, and no other work. Gives whether any check is under way.
  bool launch_checks();

  // As `synchronize`, but of the collectives it waits only for those of `team`.
  void synchronize_with(const Team& team);

  // Whether a collective of this queue has ended by `deadline`. With `raises`, its failure is raised.
  bool wait_for(const Progress& progress, Gate::Clock::time_point deadline, bool raises);

  // Waits until the other ranks, or those of `team`, need nothing more of this queue. Raises nothing.
  void finish_collectives(const Team* team = nullptr);

  // For the steward: lets through what other ranks have agreed to. At a tick it also looks for stalls.
  void tend(bool is_tick);

  // Wait until what has been flushed is launched, or is done. They flush nothing.
  void catch_up();
  void drain();

  // Copies `value` to `host`, row-major. Raises if any of its bytes that are `used` is invalid. One that `overtakes`
  // waits for no later launch.
  void download(const ValuePtr& value, std::span<std::byte> host, bool overtakes = false, Extent used = {});

  // Raises as `download` would.
  void expect_valid(const ValuePtr& value);

  // The copy is as invalid as `value`.
  ValuePtr copy_to(const ValuePtr& value, c10::DeviceIndex device);

 private:
  explicit Queue(c10::DeviceIndex device) : device_(device), executor_(device) {}
  static void advance_all();

  // These need the lock.
  void launch_for(const Value& value);  // Unless it is computed and no check is pending.
  void launch_all(const char* why, bool is_read = false, const Value* wanted = nullptr);
  void launch_initializers();
  void launch_loop();
  void launch_if_awaited();
  void call_back();
  void recall(const Value* wanted);
  Calls take(size_t count);
  void wait_for(const Value& value, std::unique_lock<std::mutex>& lock, bool overtakes = false);
  void wait_at_gate(std::unique_lock<std::mutex>& lock);

  static constexpr size_t kFirstLook = 1024;

  const c10::DeviceIndex device_;
  std::mutex mutex_;
  Calls calls_;
  Executor executor_;
  Gate gate_{executor_};
  std::deque<std::shared_ptr<const Collective>> collectives_;  // Those among the calls.
  size_t seen_calls_ = 0;                                      // How many there have been since `idle_since_`.
  Gate::Clock::time_point idle_since_;
  std::deque<std::pair<uint64_t, std::function<void()>>> callbacks_;  // By the gate's marks.
  ValueList losses_;                                                  // The latest scalars of a forward pass.
  int64_t uploaded_ = 0;                                              // The bytes since the first pending call.
  std::atomic<bool> creates_state_{false};
  std::atomic<const char*> cut_due_{nullptr};   // Why, if a cut has been asked for,
  std::atomic<const char*> cut_line_{nullptr};  // and at which line if that is known.
  std::atomic<bool> look_due_{false};
  std::atomic<bool> may_be_ahead_{false};  // Of the compiler.
  std::atomic<bool> holds_backward_{false};
  size_t next_look_ = kFirstLook;  // The length at which to look for a loop.
};

}  // namespace torchtpu::engine
