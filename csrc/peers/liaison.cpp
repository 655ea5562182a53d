#include "peers/liaison.h"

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

uint64_t topic(Offer::Kind kind, bool is_second_pass) { return (kind == Offer::Kind::Fused ? 0 : 2) + is_second_pass; }

Words opening(const Offer& offer, bool veto) {
  ir::Hash terms;
  for (const uint64_t word : offer.terms) terms.add(word);
  Words words{veto};
  for (const uint64_t word : {offer.subject.low, offer.subject.high, terms.low, terms.high}) {
    words.insert(words.end(), {word, ~word});
  }
  words.push_back(offer.wish);
  return words;
}

bool all_equal(const Words& words, size_t at) { return words[at] == ~words[at + 1] && words[at + 2] == ~words[at + 3]; }

}  // namespace

Liaison::Liaison(int rank, const std::string& host, std::function<void()> on_change)
    : rank_(rank), on_change_(std::move(on_change)), mailbox_(host), thread_([this] { serve(); }) {}

Liaison::~Liaison() {
  {
    const std::scoped_lock lock(mutex_);
    closed_at_ = Clock::now();
    mailbox_.wake();
  }
  thread_.join();
}

void Liaison::serve() {
  std::unique_lock lock(mutex_);
  Clock::time_point looked = Clock::now();
  while (!closed_at_ || (mailbox_.has_unsent() && Clock::now() - *closed_at_ < kLongestFarewell)) {
    for (const Words& message : mailbox_.receive(lock, kTick)) meetings_.receive(message);
    if (Clock::now() - looked < kTick) continue;
    meetings_.notice_losses();
    looked = Clock::now();
  }
}

void Liaison::introduce(int rank, Address address, int64_t device) {
  const std::scoped_lock lock(mutex_);
  mailbox_.introduce(rank, std::move(address));
  devices_[rank] = device;
}

std::optional<int64_t> Liaison::device_of(int rank) {
  const std::scoped_lock lock(mutex_);
  const auto found = devices_.find(rank);
  return found == devices_.end() ? std::nullopt : std::optional(found->second);
}

TicketPtr Liaison::offer(Offer offer) {
  const auto ticket = std::make_shared<Ticket>(std::move(offer));
  Words words = opening(ticket->offer, /*veto=*/false);
  const std::scoped_lock lock(mutex_);
  join_first(ticket, std::move(words));
  return ticket;
}

void Liaison::decline(const Seat& seat) {
  const std::scoped_lock lock(mutex_);
  meetings_.join(seat, topic(Offer::Kind::Fused, false), Words(kWish, ~uint64_t{0}), nullptr);
}

// The words of one group go on to the next. The groups are the axes of a grid, so all ranks learn of all.
void Liaison::join_first(const TicketPtr& ticket, Words words) {
  const size_t seat = ticket->offered++;
  const auto done = [this, ticket, seat](const Words& merged, std::optional<int> lost) {
    if (lost) return end(ticket, Outcome::Lost, *lost);
    if (ticket->verdict.outcome == Outcome::Open) ticket->offer.wish = merged[kWish];
    if (!all_equal(merged, kSubject)) return end(ticket, Outcome::Differs);
    ticket->owed.push_back(seat);
    if (merged[kVeto] || ticket->verdict.outcome != Outcome::Open) return end(ticket, Outcome::Withdrawn);
    if (ticket->offered < ticket->offer.seats.size()) return join_first(ticket, merged);

    ticket->clock = ++clock_ << kRankBits | rank_;
    if (ticket->offer.kind != Offer::Kind::Talk) order_[ticket->clock] = ticket.get();
    Words next{false, ticket->clock};
    if (!all_equal(merged, kTerms)) next.insert(next.end(), ticket->offer.terms.begin(), ticket->offer.terms.end());
    join_second(ticket, std::move(next));
  };
  meetings_.join(ticket->offer.seats[seat], topic(ticket->offer.kind, false), std::move(words), done);
}

void Liaison::join_second(const TicketPtr& ticket, Words words) {
  const size_t seat = ticket->owed.back();
  ticket->owed.pop_back();
  const auto done = [this, ticket](const Words& merged, std::optional<int> lost) {
    if (lost) return end(ticket, Outcome::Lost, *lost);
    if (merged[kVeto] || ticket->verdict.outcome != Outcome::Open) return end(ticket, Outcome::Withdrawn);
    if (!ticket->owed.empty()) return join_second(ticket, merged);

    if (order_.erase(ticket->clock)) order_[merged[kClock]] = ticket.get();
    ticket->clock = merged[kClock];
    clock_ = std::max(clock_, ticket->clock >> kRankBits);
    if (merged.size() > kClock + 1) ticket->offer.terms.assign(merged.begin() + kClock + 1, merged.end());
    ticket->verdict.outcome = Outcome::Agreed;
    announce();
  };
  meetings_.join(ticket->offer.seats[seat], topic(ticket->offer.kind, true), std::move(words), done);
}

// Brings a veto to each meeting at which others may wait for this ticket.
void Liaison::end(const TicketPtr& ticket, Outcome outcome, int lost) {
  if (ticket->verdict.outcome == Outcome::Open) ticket->verdict = {outcome, lost};
  order_.erase(std::exchange(ticket->clock, 0));
  const Offer& offer = ticket->offer;
  while (ticket->offered < offer.seats.size()) join_first(ticket, opening(offer, /*veto=*/true));
  for (const size_t seat : std::exchange(ticket->owed, {})) {
    meetings_.join(offer.seats[seat], topic(offer.kind, true), {true}, nullptr);
  }
  announce();
}

void Liaison::announce() {
  changed_.notify_all();
  on_change_();
}

Verdict Liaison::verdict(const Ticket& ticket) {
  const std::scoped_lock lock(mutex_);
  Verdict verdict = ticket.verdict;
  verdict.is_due = verdict.outcome == Outcome::Agreed && !order_.empty() && order_.begin()->second == &ticket;
  return verdict;
}

Verdict Liaison::wait(const Ticket& ticket, Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, deadline, [&] { return ticket.verdict.outcome != Outcome::Open; });
  return ticket.verdict;
}

bool Liaison::withdraw(const TicketPtr& ticket, bool by_force) {
  const std::scoped_lock lock(mutex_);
  if (ticket->verdict.outcome == Outcome::Agreed || (ticket->clock != 0 && !by_force)) return false;
  end(ticket, Outcome::Withdrawn);
  return true;
}

void Liaison::release(const Ticket& ticket) {
  const std::scoped_lock lock(mutex_);
  order_.erase(ticket.clock);
  announce();
}

std::shared_ptr<const Poll> Liaison::poll(std::vector<Seat> seats, uint64_t round, Words words) {
  const auto poll = std::make_shared<Poll>(std::move(seats), round, std::move(words));
  const std::scoped_lock lock(mutex_);
  join_poll(poll, 0);
  return poll;
}

// One more word tells the next group of a loss.
void Liaison::join_poll(const std::shared_ptr<Poll>& poll, size_t seat) {
  Words words{poll->lost ? static_cast<uint64_t>(*poll->lost) + 1 : 0};
  words.insert(words.end(), poll->words.begin(), poll->words.end());
  const auto done = [this, poll, seat](const Words& merged, std::optional<int> lost) {
    poll->words.assign(merged.begin() + 1, merged.end());
    poll->lost = merged[0] ? static_cast<int>(merged[0] - 1) : lost;
    if (seat + 1 < poll->seats.size()) return join_poll(poll, seat + 1);
    poll->has_ended = true;
    announce();
  };
  meetings_.join(poll->seats[seat], kFirstPoll + poll->round, std::move(words), done);
}

bool Liaison::wait(const Poll& poll, Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  return changed_.wait_until(lock, deadline, [&] { return poll.has_ended; });
}

std::optional<Clock::time_point> Liaison::awaited_since(const Seat& seat) {
  const std::scoped_lock lock(mutex_);
  const auto fused = meetings_.awaited_since(seat, topic(Offer::Kind::Fused, false));
  return fused ? fused : meetings_.awaited_since(seat, topic(Offer::Kind::Alone, false));
}

}  // namespace torchtpu::peers
