// One program in flight, with what is needed to explain its failure.
#pragma once

#include "engine/catalog.h"
#include "engine/link.h"

namespace torchtpu::engine {

class Launch {
 public:
  // Waits for `program` to be compiled, starts it, and gives the plan's outputs their buffers. If it raises, nothing
  // has been consumed.
  Launch(c10::DeviceIndex device, const Plan& plan, const Program& program);
  ~Launch();
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;

  uint64_t number() const { return number_; }  // Later launches have higher ones.
  bool is_done() const;
  const Site& first() const { return first_; }
  void on_done(std::function<void()> callback) const { done_.on_ready(std::move(callback)); }
  void on_report(std::function<void()> callback) const;

  // It can be interrupted, so no lock may be held.
  void wait() const;

  // Waits, and gives the error of the program, or null.
  std::exception_ptr outcome() const;

  // Once it has ended well: whether any check has failed, and the offending number if this one has.
  bool has_failed_check() const;
  std::optional<int64_t> offender(size_t check) const;

 private:
  [[noreturn]] void raise_failure(const pjrt::Error& error) const;

  static inline std::atomic<uint64_t> count_{0};
  const uint64_t number_ = ++count_;
  c10::DeviceIndex device_;
  Compilation compilation_;
  Site first_;
  Site last_;
  size_t call_count_;
  pjrt::Event done_;
  std::exception_ptr unread_;  // Why the report of the checks could not be asked for.
  CheckReport report_;
  // The donated inputs and the report. Destroying the handle of any would wait for the program.
  std::vector<pjrt::Buffer> in_use_;
  pjrt::Event report_arrived_;
};

}  // namespace torchtpu::engine
