// Launches runs of calls on one device in the order given, while their programs compile side by side.
#pragma once

#include <deque>
#include <mutex>

#include "engine/launch.h"

namespace torchtpu::engine {

// It is part of a queue, and needs the queue's lock.
class Executor {
 public:
  explicit Executor(c10::DeviceIndex device) : device_(device) {}

  // Does not wait for a compile, unless much is waiting already.
  void submit(Calls run);

  // As `submit`, but may use a program that was compiled for the same step with other tensors held. If the host is
  // about to read, what that program lacks, other than `wanted`, is deferred.
  void submit_step(Calls run, bool is_read, const Value* wanted);

  // Gives back the deferred calls if `wanted` or a call of `run` needs one of them. They must then run first.
  Calls recall(const Calls& run, const Value* wanted);

  // Launches the runs whose programs are ready.
  void advance();

  // Launches all that has been submitted so far. Other threads can go on while it waits for the compiler.
  void catch_up(std::unique_lock<std::mutex>& lock);

  // Waits for all that has been launched so far.
  void wait(std::unique_lock<std::mutex>& lock);

  // Raises the first error that has not been raised yet.
  void raise_error();

  bool may_fail_a_check() const;
  std::shared_ptr<const Launch> latest() const { return running_.empty() ? nullptr : running_.back(); }

 private:
  struct Job {
    Calls run;
    Plan plan;
    ProgramPtr program;
  };

  void start(Calls run, Plan plan);
  bool try_launch(const Plan& plan, const Program& program);
  void launch_front();
  void launch_with_care(std::span<Call> run);
  void launch_or_wait_for_room(const Plan& plan);
  void give_up(const Call& call, const std::exception& error);
  void defer(Call call);
  void reap();

  const c10::DeviceIndex device_;
  std::deque<Job> waiting_;  // For their programs, or for those of earlier jobs.
  size_t waiting_calls_ = 0;
  uint64_t jobs_done_ = 0;
  std::deque<std::shared_ptr<const Launch>> running_;
  Calls deferred_;
  bool defers_outputs_ = true;
  std::exception_ptr unraised_;
};

}  // namespace torchtpu::engine
