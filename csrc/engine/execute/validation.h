// Finds out which results of a launch are invalid, once it and the launches before it have ended.
#pragma once

#include "engine/calls/dataflow.h"
#include "engine/execute/failure_exchange.h"
#include "engine/execute/launch.h"

namespace torchtpu::engine {

// It holds no array, so it changes no program. Unless something has failed, it never looks at the dataflow that it
// keeps. It belongs to a queue, and needs the queue's lock.
class Validation {
 public:
  // Gives the plan's outputs their validity. `exchange` is for a launch that other ranks take part in.
  Validation(c10::DeviceIndex device, const Plan& plan, std::shared_ptr<const Launch> launch,
             std::optional<FailureExchange> exchange = {});

  const std::shared_ptr<const Launch>& launch() const { return launch_; }
  ValidityPtr validity() const { return validity_; }
  bool has_checks() const { return !checked_.empty(); }

  // Does not wait. Gives whether the validity is known. Those of all earlier launches must be.
  bool conclude();

  // Gives what waits a while for whatever `conclude` lacks. That needs no lock.
  std::function<void()> waiter() const;

 private:
  struct UnprovenInput {
    size_t input;
    ValidityPtr validity;
    uint32_t result;
  };
  struct Checked {
    ir::FunctionPtr function;
    CallSite site;
    Call::Checks checks;
  };
  struct Result {
    std::vector<Taint> results{};
    std::vector<Taint> to_collectives{};  // The taint of this rank's input to each.
    std::vector<FailurePtr> failures{};   // The new ones.
  };

  Taint find_loss() const;
  Result propagate() const;
  Taint taint_of_check(size_t number, bool is_assertion, Result& result) const;
  FailurePtr attribute(std::shared_ptr<Failure> failure, const CallSite& site) const;

  c10::DeviceIndex device_;
  int64_t step_;
  std::shared_ptr<const Launch> launch_;
  std::shared_ptr<Validity> validity_;
  std::optional<FailureExchange> exchange_;
  size_t input_count_;
  std::vector<UnprovenInput> unproven_;  // The inputs that were not known to be valid.
  std::vector<Checked> checked_;
  Dataflow flow_;  // Empty unless the validity is suspect.
  bool has_ended_ = false;
};

}  // namespace torchtpu::engine
