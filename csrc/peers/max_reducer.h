// An all-reduce between hosts: each member of a group brings some words, and gets the elementwise maximum of all.
#pragma once

#include <functional>
#include <memory>
#include <tuple>

#include "peers/mailbox.h"

namespace torchtpu::peers {

// A process group. Its members issue its collectives in one order, so a sequence number means the same to all.
struct Group {
  uint64_t id = 0;         // The same for all members.
  std::vector<int> ranks;  // Global ones.
  size_t position = 0;     // Ours among them.
};

// One collective of a group.
struct CollectiveId {
  std::shared_ptr<const Group> group;
  uint64_t sequence = 0;
};

// It uses the dissemination pattern: in round k each member sends what it has so far to the member 2^k positions on, so
// n members need ceil(log2(n)) rounds. Words may arrive twice that way, which a maximum does not mind. Any number of
// reductions can be open at once, and they end in any order.
class MaxReducer {
 public:
  explicit MaxReducer(Mailbox& mailbox) : mailbox_(mailbox) {}

  // `lost` is a member that has gone, and then the words are incomplete.
  using Done = std::function<void(const Words& words, std::optional<int> lost)>;

  // A collective id has one reduction for each `topic`. Words that a member does not bring count as 0.
  void join(const CollectiveId& id, uint64_t topic, Words words, Done done);

  void receive(const Words& message);
  // Ends the reductions that wait for a rank that has gone.
  void check_for_lost_ranks();

  // Since when another member has been at a reduction that we have not joined.
  std::optional<Clock::time_point> awaited_since(const CollectiveId& id, uint64_t topic) const;

 private:
  using Key = std::tuple<uint64_t, uint64_t, uint64_t>;  // Group id, sequence number and topic.
  struct Reduction {
    std::shared_ptr<const Group> group;  // Null until we join.
    Words words;
    Done done;
    uint64_t round = 0;
    uint64_t lost = 0;                // A lost rank plus one, or 0.
    std::map<uint64_t, Words> inbox;  // By round.
    Clock::time_point opened = Clock::now();
  };

  void send(const Key& key, const Reduction& reduction);
  void proceed(const Key& key);

  Mailbox& mailbox_;
  std::map<Key, Reduction> open_;
};

}  // namespace torchtpu::peers
