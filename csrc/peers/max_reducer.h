// A reduction gives each member of a group the elementwise maximum of the words that all have brought.
#pragma once

#include <functional>
#include <memory>
#include <tuple>

#include "peers/mailbox.h"

namespace torchtpu::peers {

// Its members number their collectives alike.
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

// Any number can be open at once, and they end in any order. In round k each member writes to the one 2^k places on,
// so a reduction takes as many rounds as the group's size has bits.
class MaxReducer {
 public:
  explicit MaxReducer(Mailbox& mailbox) : mailbox_(mailbox) {}

  // `lost` is a member that has gone, and then the words are incomplete.
  using Done = std::function<void(const Words& words, std::optional<int> lost)>;

  // A collective id has one reduction for each `topic`. Words that a member does not bring count as 0.
  void join(const CollectiveId& id, uint64_t topic, Words words, Done done);

  void receive(const Words& message);
  void notice_losses();

  // Since when another member has been at a reduction that we have not joined.
  std::optional<Clock::time_point> awaited_since(const CollectiveId& id, uint64_t topic) const;

 private:
  using Key = std::tuple<uint64_t, uint64_t, uint64_t>;
  struct Reduction {
    std::shared_ptr<const Group> group;  // Null until we join.
    Words words;
    Done done;
    uint64_t round = 0;
    uint64_t lost = 0;                // A rank plus one.
    std::map<uint64_t, Words> inbox;  // By round.
    Clock::time_point opened = Clock::now();
  };

  void send(const Key& key, const Reduction& reduction);
  void proceed(const Key& key);

  Mailbox& mailbox_;
  std::map<Key, Reduction> open_;
};

}  // namespace torchtpu::peers
