// Holds runs with collectives until the other ranks agree, and the runs that must wait behind them.
#pragma once

#include <list>

#include "engine/collective.h"
#include "engine/executor.h"

namespace torchtpu::engine {

// It is part of a queue, and needs the queue's lock. Only `wait` waits for another rank.
//
// A run is first offered whole. If a rank differs, each collective becomes a launch of its own, which goes as soon as
// its inputs and the other ranks are there, and the work between them goes in order.
class Gate {
 public:
  using Clock = peers::Clock;
  explicit Gate(Executor& executor) : executor_(executor) {}

  enum class Kind : uint8_t { Run, Step, Unfused };
  void submit(Calls run, Kind kind = Kind::Run);

  // Lets through what can go.
  void advance();

  // If nothing has moved for a while and someone waits for work that could go, lets that work pass the rest.
  void relieve();

  bool is_empty() const { return line_.empty() && alone_.empty(); }
  bool is_full() const;
  bool holds(const Team& team) const;

  // `has_passed(mark())` holds once all that has been submitted so far has gone on to the executor.
  uint64_t mark() const { return submitted_; }
  bool has_passed(uint64_t mark) const;

  // Gives false at `deadline`. `wanted` is the value that the wait is for, if any.
  bool wait(std::unique_lock<std::mutex>& lock, c10::function_ref<bool()> is_over, const Value* wanted = nullptr,
            Clock::time_point deadline = Clock::time_point::max());
  void note_poll() { polled_at_ = Clock::now(); }

  // How long to put up with a stall before breaking up `calls`: the more there are, the more that costs.
  static Clock::duration patience(size_t calls);

 private:
  struct Batch {
    Calls run;
    uint64_t number;
    bool is_step = false;
    std::shared_ptr<const Collective> first{};  // Null if it has no collective.
    ValueList pins{};  // The results that were held when it came, so that its program does not depend on when it goes.
    std::vector<const Value*> needs{};  // From the batches before it.
    std::optional<Clock::time_point> offered_at{};
    std::optional<Plan> plan{};
    std::vector<bool> baked{};
    std::shared_ptr<const Catalog::Draft> draft{};  // Null for a collective alone.
    peers::TicketPtr ticket{};
    ProgramPtr program{};

    bool is_alone() const { return first && run.size() == 1; }
  };
  enum class Turn : uint8_t { Waits, Gone, Refused };

  static Batch hold(Calls run, uint64_t number);
  void dissolve(std::list<Batch>::iterator batch, bool has_timed_out = false);
  Turn take_turn(Batch& batch);
  bool offer(Batch& batch);
  bool launch(Batch& batch);
  void pass(Calls run);
  static void lose(Batch& batch, const Taint& taint);
  static bool is_overdue(const Batch& batch);

  using Values = ska::flat_hash_set<const Value*>;
  Values blocked_values() const;
  bool hinders_someone(const Values& blocked, Clock::time_point since) const;

  Executor& executor_;
  std::list<Batch> line_;
  std::list<Batch> alone_;
  uint64_t submitted_ = 0;
  Clock::time_point moved_at_;
  Clock::time_point polled_at_;
  std::list<const Value*> wanted_;  // One for each waiting thread.
  std::condition_variable moved_;
};

// For tests: the name of each program that was launched with other ranks, and a hash of those ranks.
void log_linked_launches(bool on);
std::vector<std::pair<std::string, std::string>> take_linked_launches();

}  // namespace torchtpu::engine
