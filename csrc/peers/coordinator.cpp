#include "peers/coordinator.h"

#include <algorithm>

namespace torchtpu::peers {
namespace {

constexpr std::chrono::milliseconds kTick{100};
constexpr std::chrono::seconds kLongestFarewell{5};

// A clock's low bits are the rank, so no two are equal.
constexpr int kRankBits = 24;

// In both passes the first word is a veto. In the first, each word of two hashes follows with its complement, so that
// the maximum shows whether all were equal. In the second, the clock follows, and then the terms if they differ.
constexpr size_t kVeto = 0;
constexpr size_t kSubject = 1;
constexpr size_t kTerms = 5;
constexpr size_t kWish = 9;
constexpr size_t kClock = 1;

// The topics below it are those of the two passes. The rounds of a poll follow.
constexpr uint64_t kFirstPoll = 4;

uint64_t topic(Proposal::Kind kind, bool is_second_pass) {
  return (kind == Proposal::Kind::Fused ? 0 : 2) + is_second_pass;
}

Words opening(const Proposal& proposal, bool veto) {
  ir::Hash terms;
  for (const uint64_t word : proposal.terms) terms.add(word);
  Words words{veto};
  for (const uint64_t word : {proposal.subject.low, proposal.subject.high, terms.low, terms.high}) {
    words.insert(words.end(), {word, ~word});
  }
  words.push_back(proposal.wish);
  return words;
}

bool all_equal(const Words& words, size_t at) { return words[at] == ~words[at + 1] && words[at + 2] == ~words[at + 3]; }

}  // namespace

Coordinator::Coordinator(int rank, const std::string& host, std::function<void()> on_change)
    : rank_(rank), on_change_(std::move(on_change)), mailbox_(host), thread_([this] { serve(); }) {}

Coordinator::~Coordinator() {
  {
    const std::scoped_lock lock(mutex_);
    closed_at_ = Clock::now();
    mailbox_.wake();
  }
  thread_.join();
}

void Coordinator::serve() {
  std::unique_lock lock(mutex_);
  Clock::time_point looked = Clock::now();
  while (!closed_at_ || (mailbox_.has_unsent() && Clock::now() - *closed_at_ < kLongestFarewell)) {
    for (const Words& message : mailbox_.receive(lock, kTick)) reducer_.receive(message);
    if (Clock::now() - looked < kTick) continue;
    reducer_.notice_losses();
    looked = Clock::now();
  }
}

void Coordinator::introduce(int rank, Address address, int64_t device) {
  const std::scoped_lock lock(mutex_);
  mailbox_.introduce(rank, std::move(address));
  devices_[rank] = device;
}

std::optional<int64_t> Coordinator::device_of(int rank) {
  const std::scoped_lock lock(mutex_);
  const auto found = devices_.find(rank);
  return found == devices_.end() ? std::nullopt : std::optional(found->second);
}

TicketPtr Coordinator::propose(Proposal proposal) {
  const auto ticket = std::make_shared<Ticket>(std::move(proposal));
  Words words = opening(ticket->proposal, /*veto=*/false);
  const std::scoped_lock lock(mutex_);
  join_first(ticket, std::move(words));
  return ticket;
}

void Coordinator::decline(const CollectiveId& id) {
  const std::scoped_lock lock(mutex_);
  reducer_.join(id, topic(Proposal::Kind::Fused, false), Words(kWish, ~uint64_t{0}), nullptr);
}

// The words of one group go on to the next. The groups are the axes of a grid, so all ranks learn of all.
void Coordinator::join_first(const TicketPtr& ticket, Words words) {
  const size_t id = ticket->joined++;
  const auto done = [this, ticket, id](const Words& merged, std::optional<int> lost) {
    if (lost) return end(ticket, Outcome::Lost, *lost);
    if (ticket->decision.outcome == Outcome::Open) ticket->proposal.wish = merged[kWish];
    if (!all_equal(merged, kSubject)) return end(ticket, Outcome::Differs);
    ticket->owed.push_back(id);
    if (merged[kVeto] || ticket->decision.outcome != Outcome::Open) return end(ticket, Outcome::Withdrawn);
    if (ticket->joined < ticket->proposal.ids.size()) return join_first(ticket, merged);

    ticket->clock = ++clock_ << kRankBits | rank_;
    if (ticket->proposal.kind != Proposal::Kind::Host) order_[ticket->clock] = ticket.get();
    Words next{false, ticket->clock};
    if (!all_equal(merged, kTerms))
      next.insert(next.end(), ticket->proposal.terms.begin(), ticket->proposal.terms.end());
    join_second(ticket, std::move(next));
  };
  reducer_.join(ticket->proposal.ids[id], topic(ticket->proposal.kind, false), std::move(words), done);
}

void Coordinator::join_second(const TicketPtr& ticket, Words words) {
  const size_t id = ticket->owed.back();
  ticket->owed.pop_back();
  const auto done = [this, ticket](const Words& merged, std::optional<int> lost) {
    if (lost) return end(ticket, Outcome::Lost, *lost);
    if (merged[kVeto] || ticket->decision.outcome != Outcome::Open) return end(ticket, Outcome::Withdrawn);
    if (!ticket->owed.empty()) return join_second(ticket, merged);

    if (order_.erase(ticket->clock)) order_[merged[kClock]] = ticket.get();
    ticket->clock = merged[kClock];
    clock_ = std::max(clock_, ticket->clock >> kRankBits);
    if (merged.size() > kClock + 1) ticket->proposal.terms.assign(merged.begin() + kClock + 1, merged.end());
    ticket->decision.outcome = Outcome::Agreed;
    announce();
  };
  reducer_.join(ticket->proposal.ids[id], topic(ticket->proposal.kind, true), std::move(words), done);
}

// Brings a veto to each reduction at which others may wait for this ticket.
void Coordinator::end(const TicketPtr& ticket, Outcome outcome, int lost) {
  if (ticket->decision.outcome == Outcome::Open) ticket->decision = {outcome, lost};
  order_.erase(std::exchange(ticket->clock, 0));
  const Proposal& proposal = ticket->proposal;
  while (ticket->joined < proposal.ids.size()) join_first(ticket, opening(proposal, /*veto=*/true));
  for (const size_t id : std::exchange(ticket->owed, {})) {
    reducer_.join(proposal.ids[id], topic(proposal.kind, true), {true}, nullptr);
  }
  announce();
}

void Coordinator::announce() {
  changed_.notify_all();
  on_change_();
}

Decision Coordinator::decision(const Ticket& ticket) {
  const std::scoped_lock lock(mutex_);
  Decision decision = ticket.decision;
  decision.is_due = decision.outcome == Outcome::Agreed && !order_.empty() && order_.begin()->second == &ticket;
  return decision;
}

Decision Coordinator::wait(const Ticket& ticket, Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, deadline, [&] { return ticket.decision.outcome != Outcome::Open; });
  return ticket.decision;
}

bool Coordinator::withdraw(const TicketPtr& ticket, bool by_force) {
  const std::scoped_lock lock(mutex_);
  if (ticket->decision.outcome == Outcome::Agreed || (ticket->clock != 0 && !by_force)) return false;
  end(ticket, Outcome::Withdrawn);
  return true;
}

void Coordinator::release(const Ticket& ticket) {
  const std::scoped_lock lock(mutex_);
  order_.erase(ticket.clock);
  announce();
}

std::shared_ptr<const Poll> Coordinator::poll(std::vector<CollectiveId> ids, uint64_t round, Words words) {
  const auto poll = std::make_shared<Poll>(std::move(ids), round, std::move(words));
  const std::scoped_lock lock(mutex_);
  join_poll(poll, 0);
  return poll;
}

// One more word tells the next group of a loss.
void Coordinator::join_poll(const std::shared_ptr<Poll>& poll, size_t id) {
  Words words{poll->lost ? static_cast<uint64_t>(*poll->lost) + 1 : 0};
  words.insert(words.end(), poll->words.begin(), poll->words.end());
  const auto done = [this, poll, id](const Words& merged, std::optional<int> lost) {
    poll->words.assign(merged.begin() + 1, merged.end());
    poll->lost = merged[0] ? static_cast<int>(merged[0] - 1) : lost;
    if (id + 1 < poll->ids.size()) return join_poll(poll, id + 1);
    poll->has_ended = true;
    announce();
  };
  reducer_.join(poll->ids[id], kFirstPoll + poll->round, std::move(words), done);
}

bool Coordinator::wait(const Poll& poll, Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  return changed_.wait_until(lock, deadline, [&] { return poll.has_ended; });
}

std::optional<Clock::time_point> Coordinator::awaited_since(const CollectiveId& id) {
  const std::scoped_lock lock(mutex_);
  const auto fused = reducer_.awaited_since(id, topic(Proposal::Kind::Fused, false));
  return fused ? fused : reducer_.awaited_since(id, topic(Proposal::Kind::Alone, false));
}

}  // namespace torchtpu::peers
