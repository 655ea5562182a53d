// One program in flight, with what is needed to explain its failure.
#pragma once

#include "engine/link.h"

namespace torchtpu::engine {

class Launch {
 public:
  // Compiles the plan if need be, starts it, and gives its outputs their buffers.
  Launch(c10::DeviceIndex device, const Plan& plan);
  ~Launch();
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;

  bool is_done() const;
  bool has_checks() const { return !checked_.empty(); }
  void on_done(std::function<void()> callback) const { done_.on_ready(std::move(callback)); }

  // Waits, and gives the error of the program or of its first failed check, or null.
  std::exception_ptr outcome() const;

 private:
  void raise_failed_check() const;

  pjrt::Event done_;
  std::vector<std::pair<ir::FunctionPtr, Site>> checked_;
  CheckReport report_{-1, 0};
  pjrt::Event report_arrived_;
};

}  // namespace torchtpu::engine
