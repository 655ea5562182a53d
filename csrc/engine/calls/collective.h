// What the engine knows of a call that other ranks take part in.
#pragma once

#include <atomic>
#include <span>

#include "engine/calls/call.h"
#include "ir/passes/collectives.h"
#include "peers/coordinator.h"

namespace torchtpu::engine {

struct Communicator {
  Communicator(peers::Group members, std::shared_ptr<peers::Coordinator> coordinator,
               std::chrono::milliseconds timeout);

  ir::Members members() const { return {std::ssize(group->ranks), stride}; }
  peers::CollectiveId next_id() { return {group, sequence++}; }

  const std::shared_ptr<const peers::Group> group;
  const std::shared_ptr<peers::Coordinator> coordinator;  // Null in a rehearsal, where this process plays all ranks.
  const int64_t stride;                                   // Not 0 if the group is a row of a grid of ranks.
  std::atomic<std::chrono::milliseconds> timeout;
  std::atomic<uint64_t> sequence{0};
};

// How far a collective has got. It belongs to the device's queue, under its lock.
struct CollectiveStatus {
  EventPtr launch;
  ValidityPtr validity;  // That of the launch.
  Taint failure;         // Why there is no launch.
};

struct Collective {
  std::shared_ptr<Communicator> comm;
  peers::CollectiveId id;
  const char* op;
  ir::Type type;  // Of what this rank brings.
  const char* line;
  Correlation correlation{};
  ir::Hash subject;          // Of all that the ranks must agree on.
  bool is_pairwise = false;  // A send or a receive. Its two ends never run the same program.
  // Moves the bytes on the CPU plugin, and raises if it cannot.
  std::function<void(const void* input, void* output)> run_on_host{};
  std::shared_ptr<CollectiveStatus> status = std::make_shared<CollectiveStatus>();
};

// Makes a collective each time that it is issued, at its group's next collective id. It does not keep the group alive.
struct CollectiveFactory {
  std::weak_ptr<const void> group;
  std::function<std::shared_ptr<const Collective>()> make;
};

// Such as "all_reduce() of float32[8], issued at train.py:41 as collective 3 of the ranks 0, 1".
std::string describe(const Collective& collective);

// The error for a collective that came to no agreement.
std::exception_ptr failure_of(const Collective& collective, const peers::Decision& decision, bool has_timed_out);

// The ranks that run one program together.
struct Clique {
  ir::DeviceSlice slice;
  bool has_interconnect;  // Whether the devices reach each other without the host.
  ir::Hash hash;
};

// Null if the collectives among `calls` cannot share a program, or if there are none.
std::shared_ptr<const Clique> clique_of(std::span<const Call* const> calls);

// Each collective on its own, and the calls between them.
std::vector<Calls> split_at_collectives(Calls segment);

}  // namespace torchtpu::engine
