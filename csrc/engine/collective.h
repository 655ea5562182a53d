// What the engine knows of a call that other ranks take part in.
#pragma once

#include <atomic>
#include <span>

#include "engine/value.h"
#include "ir/collectives.h"
#include "peers/liaison.h"

namespace torchtpu::engine {

class Launch;

struct Team {
  Team(peers::Group members, std::shared_ptr<peers::Liaison> liaison, std::chrono::milliseconds timeout);

  ir::Members members() const { return {std::ssize(group->ranks), stride}; }
  peers::Seat next_seat() { return {group, sequence++}; }

  const std::shared_ptr<const peers::Group> group;
  const std::shared_ptr<peers::Liaison> liaison;  // Null in a rehearsal, where this process plays all ranks.
  const int64_t stride;                           // Not 0 if the group is a row of a grid of ranks.
  std::atomic<std::chrono::milliseconds> timeout;
  std::atomic<uint64_t> sequence{0};
};

// How far a collective has got. It belongs to the device's queue, under its lock.
struct Progress {
  std::shared_ptr<const Launch> launch;
  VerdictPtr verdict;  // That of the launch.
  Taint failure;       // Why there is no launch.
};

struct Collective {
  std::shared_ptr<Team> team;
  peers::Seat seat;
  const char* op;
  ir::Type type;  // Of what this rank brings.
  const char* line;
  Cause cause{};
  ir::Hash subject;          // Of all that the ranks must agree on.
  bool is_pairwise = false;  // A send or a receive. Its two ends never run the same program.
  // Moves the bytes on the CPU plugin, and raises if it cannot.
  std::function<void(const void* input, void* output)> carry{};
  std::shared_ptr<Progress> progress = std::make_shared<Progress>();
};

// Makes a collective each time that it is issued, at its group's next seat. It does not keep the group alive.
struct Issuer {
  std::weak_ptr<const void> group;
  std::function<std::shared_ptr<const Collective>()> make;
};

// Such as "all_reduce() of float32[8], issued at train.py:41 as collective 3 of the ranks 0, 1".
std::string describe(const Collective& collective);

// The error for a collective that came to no agreement.
std::exception_ptr failure_of(const Collective& collective, const peers::Verdict& verdict, bool has_timed_out);

// The ranks that a program links.
struct Circle {
  ir::Slice slice;
  bool is_wired;  // Whether the devices reach each other without the host.
  ir::Hash hash;
};

// Null if the collectives among `calls` cannot share a program, or if there are none.
std::shared_ptr<const Circle> circle_of(std::span<const Call* const> calls);

inline bool links(const Call& call) { return call.collective != nullptr; }

// Each collective on its own, and the calls between them.
std::vector<Calls> split_at_collectives(Calls run);

}  // namespace torchtpu::engine
