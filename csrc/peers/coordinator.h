// Has the ranks of a clique agree on each program that they launch together, and on one order for all such launches.
//
// Ranks that launch different programs, or two programs in opposite orders, hang. So each rank first proposes its
// launch, and the proposal goes through two passes. A pass is one max-reduction (max_reducer.h) in each process group
// that the program uses.
// 1. The first pass finds out whether all have proposed the same. It lasts until the slowest rank proposes, and commits
//    nobody: a rank may withdraw, and may have many proposals open.
// 2. The second pass commits. It needs only the coordinators' own threads, so it ends promptly. It gathers late
//    withdrawals, merges the terms, and takes the greatest of the ranks' logical clocks as the launch's timestamp.
//
// Launches go in the order of their timestamps (Skeen's total-order multicast), which is the same on every rank.
#pragma once

#include <condition_variable>
#include <thread>

#include "ir/hash.h"
#include "peers/max_reducer.h"

namespace torchtpu::peers {

struct Proposal {
  enum class Kind : uint8_t {
    Fused,  // Collectives with other work. If the ranks differ, they split it and propose the pieces.
    Alone,  // One collective as a program. If the ranks differ, that is an error.
    Host,   // One collective that needs no launch.
  } kind;
  std::vector<CollectiveId> ids;  // The program's first collective in each process group that it uses.
  ir::Hash subject;               // A hash of all that must be equal on every rank.
  Words terms{};                  // Numbers that may differ. Each rank gets their elementwise maximum.
  // The size that this rank pads to, or 0. Each rank learns the maximum even if the subjects differ, so that all can
  // pad alike from then on.
  uint64_t bucket = 0;
};

enum class Outcome : uint8_t { Open, Agreed, Differs, Withdrawn, Lost };

struct Decision {
  Outcome outcome = Outcome::Open;
  int lost = -1;        // The rank that has gone, if the outcome is Lost.
  bool is_due = false;  // Agreed, and every earlier launch has been released.
};

// A proposal on its way to a decision. Only the coordinator may touch its fields while the decision is open.
struct Ticket {
  Proposal proposal;  // Once agreed, with the merged terms.
  Decision decision{};
  size_t joined = 0;           // How many of the proposal's groups we have joined the first pass in.
  std::vector<size_t> owed{};  // The groups whose members expect us in the second pass, as indices of `ids`.
  uint64_t clock = 0;          // Its timestamp, which is 0 before the second pass.
};
using TicketPtr = std::shared_ptr<Ticket>;

// A max-reduction among the ranks of a launch, outside any proposal. Only the coordinator may touch its fields until it
// has ended. Then `words` is the elementwise maximum of all ranks' words.
struct Exchange {
  std::vector<CollectiveId> ids;
  uint64_t round = 0;
  Words words;
  std::optional<int> lost{};  // A rank that has gone, and then the words are incomplete.
  bool has_ended = false;
};

// Any thread may use it. Its own thread takes no other lock, so no device can hold it up.
class Coordinator {
 public:
  // `on_change` is called, under the lock, whenever a decision may have changed.
  Coordinator(int rank, const std::string& host, std::function<void()> on_change);
  ~Coordinator();
  Coordinator(const Coordinator&) = delete;
  Coordinator& operator=(const Coordinator&) = delete;

  int rank() const { return rank_; }
  const Address& address() const { return mailbox_.address(); }
  // Says where another rank listens, and the PJRT id of its device.
  void introduce(int rank, Address address, int64_t device);
  std::optional<int64_t> device_of(int rank);

  TicketPtr propose(Proposal proposal);

  // Says that this rank will propose no fused program that begins at `id`. Ranks that do then get Differs, and need not
  // wait for a timeout.
  void decline(const CollectiveId& id);

  Decision decision(const Ticket& ticket);
  Decision wait(const Ticket& ticket, Clock::time_point deadline);

  // Gives false if it is too late, which it is from the second pass on. With `by_force` only an agreed proposal cannot
  // be withdrawn, but the other ranks may then launch without us.
  bool withdraw(const TicketPtr& ticket, bool by_force = false);

  // Says that an agreed launch has taken its turn, so that the next in the order becomes due.
  void release(const Ticket& ticket);

  // `ids` are those of the launch's proposal. Each `round` is an exchange of its own.
  std::shared_ptr<const Exchange> start_exchange(std::vector<CollectiveId> ids, uint64_t round, Words words);

  // Whether `exchange` has ended by `deadline`.
  bool wait(const Exchange& exchange, Clock::time_point deadline);

  // When another rank proposed a launch that begins at `id`, if one has and we have not.
  std::optional<Clock::time_point> awaited_since(const CollectiveId& id);

 private:
  void serve();
  void join_first_pass(const TicketPtr& ticket, Words words);
  void join_second_pass(const TicketPtr& ticket, Words words);
  void join_exchange(const std::shared_ptr<Exchange>& exchange, size_t group);
  void end(const TicketPtr& ticket, Outcome outcome, int lost_rank = -1);
  void notify();

  const int rank_;
  const std::function<void()> on_change_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Mailbox mailbox_;
  MaxReducer reducer_{mailbox_};
  std::map<int, int64_t> devices_;
  // Unreleased launches by timestamp, which is a lower bound until they are agreed.
  std::map<uint64_t, const Ticket*> order_;
  uint64_t clock_ = 0;
  std::optional<Clock::time_point> closed_at_;
  std::thread thread_;
};

}  // namespace torchtpu::peers
