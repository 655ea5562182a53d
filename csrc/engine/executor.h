// Launches runs of calls on one device in the order given, while their programs compile side by side.
#pragma once

#include <deque>
#include <mutex>

#include "engine/inquiry.h"

namespace torchtpu::engine {

// It is part of a queue, and needs the queue's lock.
class Executor {
 public:
  explicit Executor(c10::DeviceIndex device) : device_(device) {}

  // Does not wait for a compile.
  void submit(Calls run);

  // As `submit`, but may use a program that was compiled for the same step with other tensors held. If the host is
  // about to read, what that program lacks, other than `wanted`, is deferred.
  void submit_step(Calls run, bool is_read, const Value* wanted);

  // Launches now, or raises. All that was submitted must have been launched, and `program` compiled.
  bool is_ready_for(const Program& program) const;
  const Inquiry& launch_exactly(const Plan& plan, const Program& program, Hearing hearing);

  // Lists `error` as a failure of `call`.
  Taint blame(const Call& call, const std::exception_ptr& error) const;

  // Leaves the results of `call` invalid, and without data.
  static void lose(const Call& call, const Taint& taint);

  // Gives back the deferred calls if `wanted` or a call of `run` needs one of them. They must then run first.
  Calls recall(const Calls& run, const Value* wanted);

  // Launches the runs whose programs are ready.
  void advance();

  // Waits for the compiler if the host is too far ahead of it.
  void keep_pace(std::unique_lock<std::mutex>& lock);

  // Launches all that has been submitted so far. Other threads can go on while it waits for the compiler.
  void catch_up(std::unique_lock<std::mutex>& lock);

  // Waits for all that has been submitted so far, or only for the launches up to the one that gives `value`.
  // Their verdicts are known afterwards.
  void wait(std::unique_lock<std::mutex>& lock, const Value* value = nullptr);

  // Concludes the launches that have ended.
  void reap();

  bool may_fail_a_check() const;
  bool is_waiting() const { return !waiting_.empty(); }
  std::shared_ptr<const Launch> latest() const { return running_.empty() ? nullptr : running_.back().launch(); }

 private:
  struct Job {
    Calls run;
    Plan plan;
    ProgramPtr program;
  };

  void start(Calls run, Plan plan);
  bool try_launch(const Plan& plan, const Program& program);
  void launch_front();
  void wait_for_compiler(std::unique_lock<std::mutex>& lock);
  void launch_with_care(std::span<Call> run);
  void launch_or_wait_for_room(const Plan& plan);
  void give_up(const Plan& plan, const std::exception& error);
  void defer(Call call);

  const c10::DeviceIndex device_;
  std::deque<Job> waiting_;  // For their programs, or for those of earlier jobs.
  size_t waiting_calls_ = 0;
  uint64_t jobs_done_ = 0;
  std::deque<Inquiry> running_;
  Calls deferred_;
  bool defers_outputs_ = true;
};

}  // namespace torchtpu::engine
