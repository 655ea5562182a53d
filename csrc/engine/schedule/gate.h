// Holds segments with collectives until the other ranks agree, and the segments that must wait behind them.
#pragma once

#include <list>

#include "engine/calls/collective.h"
#include "engine/execute/executor.h"

namespace torchtpu::engine {

// It is part of a queue, and needs the queue's lock. Only `wait` waits for another rank.
//
// A segment is first proposed whole. If a rank differs, each collective becomes a launch of its own, which goes as soon
// as its inputs and the other ranks are there, and the work between them goes in order.
class Gate {
 public:
  using Clock = peers::Clock;
  explicit Gate(Executor& executor) : executor_(executor) {}

  enum class Kind : uint8_t { Plain, Step, Unfused };
  void submit(Calls segment, Kind kind = Kind::Plain, std::optional<HostRead> read = {});

  // Lets through what can go.
  void advance();

  // If nothing has moved for a while and someone waits for work that could go, lets that work pass the rest.
  void relieve();

  bool is_empty() const { return line_.empty() && alone_.empty(); }
  bool is_full() const;
  bool holds(const Communicator& comm) const;

  // `has_passed(mark())` holds once all that has been submitted so far has gone on to the executor.
  uint64_t mark() const { return submitted_; }
  bool has_passed(uint64_t mark) const;

  // Gives false at `deadline`. `wanted` is the array that the wait is for, if any.
  bool wait(std::unique_lock<std::mutex>& lock, c10::function_ref<bool()> is_over, const Array* wanted = nullptr,
            Clock::time_point deadline = Clock::time_point::max());
  void note_poll() { polled_at_ = Clock::now(); }

  // How long to put up with a stall before breaking up `calls`: the more there are, the more that costs.
  static Clock::duration patience(size_t calls);

 private:
  struct Entry {
    Calls segment;
    uint64_t number;
    bool is_step = false;
    std::shared_ptr<const Collective> first{};  // Null if it has no collective.
    ArrayList pins{};  // The results that were held when it came, so that its program does not depend on when it goes.
    std::vector<const Array*> needs{};  // From the entries before it.
    std::optional<Clock::time_point> proposed_at{};
    std::optional<Plan> plan{};
    std::vector<bool> specialized{};
    std::shared_ptr<const ProgramCache::Draft> draft{};  // Null for a collective alone.
    peers::TicketPtr ticket{};
    ProgramPtr program{};
    Executor::Preparation preparation{};

    bool is_alone() const { return first && segment.size() == 1; }
  };
  enum class Turn : uint8_t { Waits, Gone, Refused };

  static Entry hold(Calls segment, uint64_t number);
  void dissolve(std::list<Entry>::iterator entry, bool has_timed_out = false);
  Turn take_turn(Entry& entry);
  bool propose(Entry& entry);
  bool launch(Entry& entry);
  void pass(Calls segment);
  static void lose(Entry& entry, const Taint& taint);
  static bool is_overdue(const Entry& entry);

  using Arrays = ska::flat_hash_set<const Array*>;
  Arrays blocked_arrays() const;
  bool hinders_someone(const Arrays& blocked, Clock::time_point since) const;

  Executor& executor_;
  std::list<Entry> line_;
  std::list<Entry> alone_;
  uint64_t submitted_ = 0;
  Clock::time_point moved_at_;
  Clock::time_point polled_at_;
  std::list<const Array*> wanted_;  // One for each waiting thread.
  std::condition_variable moved_;
};

// For tests: the name of each program that was launched with other ranks, and a hash of those ranks.
void log_shared_launches(bool on);
std::vector<std::pair<std::string, std::string>> take_shared_launches();

}  // namespace torchtpu::engine
