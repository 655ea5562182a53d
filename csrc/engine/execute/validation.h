// Finds out which results of a launch are invalid, once it and the launches before it have ended.
#pragma once

#include "engine/calls/dataflow.h"
#include "engine/execute/failure_exchange.h"
#include "engine/execute/launch.h"

namespace torchtpu::engine {

// A result can be invalid in three ways: the launch fails as a whole (it is lost), a check in it fails, or it reads an
// invalid input, which may be another rank's. A loss invalidates every result. In the other two cases the failure
// spreads along the dataflow as a taint, and the results that do not depend on it stay valid.
//
// It holds no array, since a reference would change what later programs give and donate. Unless something has failed,
// it never walks the dataflow that it keeps. It belongs to a queue, and needs the queue's lock.
class Validation {
 public:
  // Gives the plan's outputs their validity. `exchange` is for a launch that other ranks take part in.
  Validation(c10::DeviceIndex device, const Plan& plan, std::shared_ptr<const Launch> launch,
             std::optional<FailureExchange> exchange = {});

  const std::shared_ptr<const Launch>& launch() const { return launch_; }
  ValidityPtr validity() const { return validity_; }
  bool has_checks() const { return !checked_.empty(); }

  // Completes the validity if it can, and gives whether that is known now. It never waits. All earlier launches must
  // have been concluded, since their results may be this one's inputs.
  bool conclude();

  // Gives a function that waits a while for whatever `conclude` lacks. It can be called without the queue's lock.
  std::function<void()> waiter() const;

 private:
  // An input that was not known to be valid at the launch: it is result number `result` of `validity`.
  struct UnverifiedInput {
    size_t input;
    ValidityPtr validity;
    uint32_t result;
  };
  struct CheckedCall {
    ir::FunctionPtr function;
    CallSite site;
    Call::Checks checks;
  };
  struct Propagation {
    std::vector<Taint> results{};
    std::vector<Taint> to_collectives{};  // The taint of this rank's input to each collective.
    std::vector<FailurePtr> failures{};   // Those that this launch is the first to find.
  };

  Taint find_loss() const;
  Propagation propagate() const;
  Taint taint_of_check(size_t number, bool is_assertion, Propagation& result) const;
  FailurePtr attributed_to(std::shared_ptr<Failure> failure, const CallSite& site) const;

  c10::DeviceIndex device_;
  int64_t step_;
  std::shared_ptr<const Launch> launch_;
  std::shared_ptr<Validity> validity_;
  std::optional<FailureExchange> exchange_;
  size_t input_count_;
  std::vector<UnverifiedInput> unverified_;
  std::vector<CheckedCall> checked_;
  Dataflow dataflow_;  // Empty unless the validity is suspect.
  bool has_ended_ = false;
};

}  // namespace torchtpu::engine
