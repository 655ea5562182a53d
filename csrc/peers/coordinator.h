// Has ranks agree on each launch that links them, and on one order for all such launches.
//
// A ticket passes through its groups twice. The first pass finds out whether all have proposed the same. It binds
// nobody, can take as long as a rank likes, and many can be under way. The second needs only the coordinators' threads,
// so it ends promptly. It counts the last votes, merges the terms and takes the greatest of the ranks' clocks. Launches
// go in the order of those clocks (Skeen's algorithm), so no two ranks start two programs in opposite orders.
#pragma once

#include <condition_variable>
#include <thread>

#include "ir/hash.h"
#include "peers/max_reducer.h"

namespace torchtpu::peers {

struct Proposal {
  enum class Kind : uint8_t {
    Fused,  // A program with other work in it. It is no error if the ranks differ.
    Alone,  // One collective, as a program.
    Host,   // One collective that needs no launch.
  } kind;
  std::vector<CollectiveId> ids;  // The first of each group that it uses.
  ir::Hash subject;               // What must be equal.
  Words terms{};                  // What may differ. The outcome is the elementwise maximum.
  uint64_t wish = 0;  // Becomes the maximum even if the subjects differ, so that the next proposals may not.
};

enum class Outcome : uint8_t { Open, Agreed, Differs, Withdrawn, Lost };

struct Decision {
  Outcome outcome = Outcome::Open;
  int lost = -1;
  bool is_due = false;  // Agreed, and every earlier launch has been released.
};

// Its fields are the coordinator's.
struct Ticket {
  Proposal proposal;  // Once agreed, with the merged terms.
  Decision decision{};
  size_t joined = 0;           // Collective ids whose first reduction we have joined.
  std::vector<size_t> owed{};  // Collective ids whose members will all come to the second.
  uint64_t clock = 0;          // Not 0 from the second pass on.
};
using TicketPtr = std::shared_ptr<Ticket>;

// The elementwise maximum of all ranks' words. Its fields are the coordinator's until it has ended.
struct Poll {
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
  void introduce(int rank, Address address, int64_t device);
  std::optional<int64_t> device_of(int rank);

  TicketPtr propose(Proposal proposal);

  // Tells those who propose a fused program that begins at `id` that we will not.
  void decline(const CollectiveId& id);

  Decision decision(const Ticket& ticket);
  Decision wait(const Ticket& ticket, Clock::time_point deadline);

  // Gives false if it is too late. With `by_force` it never is, but the other ranks may go on without us.
  bool withdraw(const TicketPtr& ticket, bool by_force = false);

  // Lets the next launch be due.
  void release(const Ticket& ticket);

  // Among the ranks of a launch, given the collective ids of its proposal. Each `round` is a poll of its own.
  std::shared_ptr<const Poll> poll(std::vector<CollectiveId> ids, uint64_t round, Words words);

  // Whether `poll` has ended by `deadline`.
  bool wait(const Poll& poll, Clock::time_point deadline);

  // Since when another rank has waited for us at `id`.
  std::optional<Clock::time_point> awaited_since(const CollectiveId& id);

 private:
  void serve();
  void join_first(const TicketPtr& ticket, Words words);
  void join_second(const TicketPtr& ticket, Words words);
  void join_poll(const std::shared_ptr<Poll>& poll, size_t id);
  void end(const TicketPtr& ticket, Outcome outcome, int lost = -1);
  void announce();

  const int rank_;
  const std::function<void()> on_change_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Mailbox mailbox_;
  MaxReducer reducer_{mailbox_};
  std::map<int, int64_t> devices_;
  std::map<uint64_t, const Ticket*> order_;  // By clock, which is only a lower bound until the ticket is agreed.
  uint64_t clock_ = 0;
  std::optional<Clock::time_point> closed_at_;
  std::thread thread_;
};

}  // namespace torchtpu::peers
