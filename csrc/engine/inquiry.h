// Finds out which results of a launch are invalid, once it and the launches before it have ended.
#pragma once

#include "engine/flow.h"
#include "engine/hearing.h"
#include "engine/launch.h"

namespace torchtpu::engine {

// It holds no value, so it changes no program. Unless something has failed, it never looks at the flow that it keeps.
// It belongs to a queue, and needs the queue's lock.
class Inquiry {
 public:
  // Gives the plan's outputs their verdict. `hearing` is for a launch that other ranks take part in.
  Inquiry(c10::DeviceIndex device, const Plan& plan, std::shared_ptr<const Launch> launch,
          std::optional<Hearing> hearing = {});

  const std::shared_ptr<const Launch>& launch() const { return launch_; }
  VerdictPtr verdict() const { return verdict_; }
  bool has_checks() const { return !checked_.empty(); }

  // Does not wait. Gives whether the verdict is known. Those of all earlier launches must be.
  bool conclude();

  // Gives what waits a while for whatever `conclude` lacks. That needs no lock.
  std::function<void()> waiter() const;

 private:
  struct Doubt {
    size_t input;
    VerdictPtr verdict;
    uint32_t result;
  };
  struct Checked {
    ir::FunctionPtr function;
    Site site;
    bool is_repeated;  // An earlier launch has made these checks.
    bool is_made_up;   // They are made on placeholders.
  };
  struct Finding {
    std::vector<Taint> results{};
    std::vector<Taint> offered{};        // To each collective.
    std::vector<FailurePtr> failures{};  // The new ones.
  };

  Taint find_loss() const;
  Finding examine() const;
  Taint judge_check(size_t number, bool is_assertion, Finding& finding) const;
  FailurePtr claim(std::shared_ptr<Failure> failure, const Site& site) const;

  c10::DeviceIndex device_;
  int64_t step_;
  std::shared_ptr<const Launch> launch_;
  std::shared_ptr<Verdict> verdict_;
  std::optional<Hearing> hearing_;
  size_t input_count_;
  std::vector<Doubt> doubts_;  // The inputs that were not known to be valid.
  std::vector<Checked> checked_;
  Flow flow_;  // Empty unless the verdict is suspect.
  bool has_ended_ = false;
};

}  // namespace torchtpu::engine
