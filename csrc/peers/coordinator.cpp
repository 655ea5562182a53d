#include "peers/coordinator.h"

#include <algorithm>

namespace torchtpu::peers {
namespace {

constexpr std::chrono::milliseconds kTick{100};
// How long a closing coordinator keeps trying to send its last messages.
constexpr std::chrono::seconds kLongestShutdown{5};

// A timestamp's low bits are the rank, so no two are equal.
constexpr int kRankBits = 24;

// Where each field lies among the words of a pass:
// - first pass: veto, hash of the subject (4 words), hash of the terms (4 words), bucket;
// - second pass: veto, timestamp, and the terms themselves if their hashes differed.
//
// A reduction gives only maxima, so each word of a hash is followed by its complement. The maximum of the complements
// is the complement of the minimum, and all ranks are equal if the maximum and the minimum are.
constexpr size_t kVeto = 0;
constexpr size_t kSubject = 1;
constexpr size_t kTerms = 5;
constexpr size_t kBucket = 9;
constexpr size_t kClock = 1;

// Topics 0 to 3 are the two passes of fused proposals and of all others. The rounds of an exchange follow.
constexpr uint64_t kFirstExchange = 4;

uint64_t topic(Proposal::Kind kind, bool is_second_pass) {
  return (kind == Proposal::Kind::Fused ? 0 : 2) + is_second_pass;
}

Words first_pass_words(const Proposal& proposal, bool veto) {
  ir::Hash terms;
  for (const uint64_t word : proposal.terms) terms.add(word);
  Words words{veto};
  for (const uint64_t word : {proposal.subject.low, proposal.subject.high, terms.low, terms.high}) {
    words.insert(words.end(), {word, ~word});
  }
  words.push_back(proposal.bucket);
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
  Clock::time_point checked_at = Clock::now();
  while (!closed_at_ || (mailbox_.has_unsent() && Clock::now() - *closed_at_ < kLongestShutdown)) {
    for (const Words& message : mailbox_.receive(lock, kTick)) reducer_.receive(message);
    if (Clock::now() - checked_at < kTick) continue;
    reducer_.check_for_lost_ranks();
    checked_at = Clock::now();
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
  Words words = first_pass_words(ticket->proposal, /*veto=*/false);
  const std::scoped_lock lock(mutex_);
  join_first_pass(ticket, std::move(words));
  return ticket;
}

// All ones, in a word and in its complement, can never pass for equal hashes.
void Coordinator::decline(const CollectiveId& id) {
  const std::scoped_lock lock(mutex_);
  reducer_.join(id, topic(Proposal::Kind::Fused, false), Words(kBucket, ~uint64_t{0}), nullptr);
}

// Reduces in one group after another, and brings each result to the next. The groups are the axes of a grid of ranks,
// so after the last every rank has heard from every other.
void Coordinator::join_first_pass(const TicketPtr& ticket, Words words) {
  const size_t group = ticket->joined++;
  const auto done = [this, ticket, group](const Words& merged, std::optional<int> lost) {
    if (lost) return end(ticket, Outcome::Lost, *lost);
    if (ticket->decision.outcome == Outcome::Open) ticket->proposal.bucket = merged[kBucket];
    if (!all_equal(merged, kSubject)) return end(ticket, Outcome::Differs);
    ticket->owed.push_back(group);
    if (merged[kVeto] || ticket->decision.outcome != Outcome::Open) return end(ticket, Outcome::Withdrawn);
    if (ticket->joined < ticket->proposal.ids.size()) return join_first_pass(ticket, merged);

    ticket->clock = ++clock_ << kRankBits | rank_;
    if (ticket->proposal.kind != Proposal::Kind::Host) order_[ticket->clock] = ticket.get();
    Words next{false, ticket->clock};
    if (!all_equal(merged, kTerms))
      next.insert(next.end(), ticket->proposal.terms.begin(), ticket->proposal.terms.end());
    join_second_pass(ticket, std::move(next));
  };
  reducer_.join(ticket->proposal.ids[group], topic(ticket->proposal.kind, false), std::move(words), done);
}

void Coordinator::join_second_pass(const TicketPtr& ticket, Words words) {
  const size_t group = ticket->owed.back();
  ticket->owed.pop_back();
  const auto done = [this, ticket](const Words& merged, std::optional<int> lost) {
    if (lost) return end(ticket, Outcome::Lost, *lost);
    if (merged[kVeto] || ticket->decision.outcome != Outcome::Open) return end(ticket, Outcome::Withdrawn);
    if (!ticket->owed.empty()) return join_second_pass(ticket, merged);

    if (order_.erase(ticket->clock)) order_[merged[kClock]] = ticket.get();
    ticket->clock = merged[kClock];
    clock_ = std::max(clock_, ticket->clock >> kRankBits);
    if (merged.size() > kClock + 1) ticket->proposal.terms.assign(merged.begin() + kClock + 1, merged.end());
    ticket->decision.outcome = Outcome::Agreed;
    notify();
  };
  reducer_.join(ticket->proposal.ids[group], topic(ticket->proposal.kind, true), std::move(words), done);
}

// Ends a proposal that was not agreed. Other ranks may wait for it at the reductions that we have yet to join, so we
// join each of those with a veto.
void Coordinator::end(const TicketPtr& ticket, Outcome outcome, int lost_rank) {
  if (ticket->decision.outcome == Outcome::Open) ticket->decision = {outcome, lost_rank};
  order_.erase(std::exchange(ticket->clock, 0));
  const Proposal& proposal = ticket->proposal;
  while (ticket->joined < proposal.ids.size()) join_first_pass(ticket, first_pass_words(proposal, /*veto=*/true));
  for (const size_t group : std::exchange(ticket->owed, {})) {
    reducer_.join(proposal.ids[group], topic(proposal.kind, true), {true}, nullptr);
  }
  notify();
}

void Coordinator::notify() {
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
  notify();
}

std::shared_ptr<const Exchange> Coordinator::start_exchange(std::vector<CollectiveId> ids, uint64_t round,
                                                            Words words) {
  const auto exchange = std::make_shared<Exchange>(std::move(ids), round, std::move(words));
  const std::scoped_lock lock(mutex_);
  join_exchange(exchange, 0);
  return exchange;
}

// Goes from group to group as the first pass does. A leading word carries a lost rank, plus one, to the next group.
void Coordinator::join_exchange(const std::shared_ptr<Exchange>& exchange, size_t group) {
  Words words{exchange->lost ? static_cast<uint64_t>(*exchange->lost) + 1 : 0};
  words.insert(words.end(), exchange->words.begin(), exchange->words.end());
  const auto done = [this, exchange, group](const Words& merged, std::optional<int> lost) {
    exchange->words.assign(merged.begin() + 1, merged.end());
    exchange->lost = merged[0] ? static_cast<int>(merged[0] - 1) : lost;
    if (group + 1 < exchange->ids.size()) return join_exchange(exchange, group + 1);
    exchange->has_ended = true;
    notify();
  };
  reducer_.join(exchange->ids[group], kFirstExchange + exchange->round, std::move(words), done);
}

bool Coordinator::wait(const Exchange& exchange, Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  return changed_.wait_until(lock, deadline, [&] { return exchange.has_ended; });
}

std::optional<Clock::time_point> Coordinator::awaited_since(const CollectiveId& id) {
  const std::scoped_lock lock(mutex_);
  const auto fused = reducer_.awaited_since(id, topic(Proposal::Kind::Fused, false));
  return fused ? fused : reducer_.awaited_since(id, topic(Proposal::Kind::Alone, false));
}

}  // namespace torchtpu::peers
