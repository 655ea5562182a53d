// Has the ranks of a launch tell each other, once it has ended, which of its collectives they gave invalid inputs.
#pragma once

#include "engine/calls/collective.h"

namespace torchtpu::engine {

// It goes through the coordinators, so it adds nothing to the program. Usually it is one round of empty messages. After
// a failure, rounds follow until one finds no further invalid input, since a collective's invalid result can be the
// next one's input.
class FailureExchange {
 public:
  FailureExchange(std::shared_ptr<Communicator> comm, std::vector<peers::CollectiveId> ids, size_t collective_count);

  // Begins a round, with the taint of this rank's input to each collective, or with none if all are valid.
  void begin_round(std::span<const Taint> inputs);

  // For a rank whose launch has failed as a whole: says that all its inputs were invalid, and that no round follows.
  void withdraw(const Taint& loss);

  enum class State : uint8_t { Open, HasNews, Over };
  State state();

  // What is known so far: whether any rank's input to any collective was invalid, and the failure if to this one.
  bool has_failure() const { return failure_ != nullptr; }
  std::shared_ptr<Failure> failure_for(size_t collective) const;

  // Gives a function that waits a short while for the current round to end. It can be called without the queue's lock.
  std::function<void()> waiter() const;

 private:
  void send(std::span<const Taint> inputs, bool is_last);
  void give_up(const std::string& reason);

  std::shared_ptr<Communicator> comm_;
  std::vector<peers::CollectiveId> ids_;
  std::vector<bool> is_invalid_;
  std::shared_ptr<Failure> failure_;
  uint64_t rounds_ = 0;
  std::shared_ptr<const peers::Exchange> exchange_;
  peers::Clock::time_point deadline_;
};

}  // namespace torchtpu::engine
