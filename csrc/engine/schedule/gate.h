// Holds segments with collectives until the other ranks agree, and the segments that must wait behind them.
#pragma once

#include <list>

#include "engine/calls/collective.h"
#include "engine/execute/executor.h"

namespace torchtpu::engine {

// Ranks may launch a program with collectives only if all launch the same one, in the same order. The coordinator
// (peers/coordinator.h) decides that, and meanwhile the segment waits here, so that the host can go on recording.
//
// A segment is first proposed whole. If the ranks differ, it is split: each collective becomes a launch of its own,
// which goes as soon as its inputs and the other ranks are there. The work between the collectives keeps its order.
//
// It is part of a queue, and needs the queue's lock. Only `wait` waits for another rank.
class Gate {
 public:
  using Clock = peers::Clock;
  explicit Gate(Executor& executor) : executor_(executor) {}

  // A Step is a training step. An Unfused segment is split at once, and never proposed whole.
  enum class Kind : uint8_t { Plain, Step, Unfused };
  void submit(Calls segment, Kind kind = Kind::Plain, std::optional<HostRead> read = {});

  // Lets through what can go.
  void advance();

  // Breaks a stall. Holding segments in order can deadlock a script that would run eagerly: this rank waits at one
  // collective while another rank, or this host, waits for work that is queued behind it. If that has lasted for
  // `stall_timeout`, all held segments are split, and the calls that need no other rank go ahead.
  void break_stall();

  bool is_empty() const { return ordered_.empty() && singles_.empty(); }
  // Whether the host is so far ahead of the other ranks that it should wait.
  bool is_full() const;
  bool holds(const Communicator& comm) const;

  // `has_passed(mark())` holds once all that has been submitted so far has gone on to the executor.
  uint64_t mark() const { return submitted_; }
  bool has_passed(uint64_t mark) const;

  // Gives false at `deadline`. `wanted` is the array that the wait is for, if any.
  bool wait(std::unique_lock<std::mutex>& lock, c10::function_ref<bool()> is_over, const Array* wanted = nullptr,
            Clock::time_point deadline = Clock::time_point::max());
  // The host has asked whether some work is done, which `break_stall` counts as waiting.
  void note_poll() { polled_at_ = Clock::now(); }

  // How long a stall must last before that many `calls` are split. Splitting more of them costs more compiles.
  static Clock::duration stall_timeout(size_t calls);

 private:
  struct Entry {
    Calls segment;
    uint64_t number;  // In the order of submission. The pieces of a segment keep it.
    bool is_step = false;
    std::shared_ptr<const Collective> first{};  // Its first collective, or null if it has none.
    // The results that something referred to when it was submitted. Holding them keeps its interface, and so its
    // program, from depending on how long it waits.
    ArrayList pins{};
    std::vector<const Array*> needs{};  // Its inputs that earlier entries have yet to give.
    std::optional<Clock::time_point> proposed_at{};
    std::optional<Plan> plan{};
    std::vector<bool> specialized{};
    std::shared_ptr<const ProgramCache::Draft> draft{};  // Null for a single collective.
    peers::TicketPtr ticket{};
    ProgramPtr program{};
    Executor::Preparation preparation{};

    bool is_alone() const { return first && segment.size() == 1; }
  };
  // Done means launched, passed on or failed. Refused means that the entry must be split.
  enum class Progress : uint8_t { Waiting, Done, Refused };

  static Entry make_entry(Calls segment, uint64_t number);
  void split(std::list<Entry>::iterator entry, bool has_timed_out = false);
  Progress try_advance(Entry& entry);
  bool propose(Entry& entry);
  bool launch(Entry& entry);
  void release_to_executor(Calls segment);
  static void mark_lost(Entry& entry, const Taint& taint);
  static bool is_overdue(const Entry& entry);

  using Arrays = ska::flat_hash_set<const Array*>;
  Arrays blocked_arrays() const;
  bool holds_up_awaited_work(const Arrays& blocked, Clock::time_point since) const;

  Executor& executor_;
  std::list<Entry> ordered_;  // Only the first of these may go.
  std::list<Entry> singles_;  // Single collectives, which go in any order.
  uint64_t submitted_ = 0;
  Clock::time_point moved_at_;
  Clock::time_point polled_at_;
  std::list<const Array*> wanted_;  // For each waiting thread, the array that it waits for, or null.
  std::condition_variable moved_;
};

// For tests: the name of each program that was launched with other ranks, and a hash of those ranks.
void log_shared_launches(bool on);
std::vector<std::pair<std::string, std::string>> take_shared_launches();

}  // namespace torchtpu::engine
