// The words of a round, of which every rank gets the elementwise maximum. A rank whose inputs were all valid sends
// none. Any other sends:
// - whether this is the last round;
// - for each collective, whether its input was invalid;
// - one failure's kind and message, four bytes to a word. The high half of each is the rank plus one, so the maximum is
//   the highest rank's message and not a mixture.
#include "engine/execute/failure_exchange.h"

#include <algorithm>
#include <cstring>

#include "engine/base/event.h"

namespace torchtpu::engine {
namespace {

constexpr size_t kMessageWords = 512;

void write_failure(peers::Words& words, const Failure& failure, int rank) {
  std::string text = failure.message;
  if (!failure.is_relayed) text += c10::str("\n  It failed on rank ", rank, ", and a collective has passed that on.");
  text.insert(text.begin(), static_cast<char>(failure.kind));
  text.resize(kMessageWords * sizeof(uint32_t));
  for (size_t at = 0; at < text.size(); at += sizeof(uint32_t)) {
    uint32_t letters = 0;
    std::memcpy(&letters, &text[at], sizeof letters);
    words.push_back(static_cast<uint64_t>(rank + 1) << 32 | letters);
  }
}

std::shared_ptr<Failure> read_failure(std::span<const uint64_t> words) {
  std::string text;
  for (const uint64_t word : words) {
    const auto letters = static_cast<uint32_t>(word);
    text.append(reinterpret_cast<const char*>(&letters), sizeof letters);
  }
  auto failure = std::make_shared<Failure>();
  failure->kind = static_cast<Failure::Kind>(text[0]);
  failure->message = text.c_str() + 1;
  failure->is_relayed = true;
  return failure;
}

}  // namespace

FailureExchange::FailureExchange(std::shared_ptr<Communicator> comm, std::vector<peers::CollectiveId> ids,
                                 size_t collective_count)
    : comm_(std::move(comm)), ids_(std::move(ids)), is_invalid_(collective_count) {}

void FailureExchange::begin_round(std::span<const Taint> inputs) { send(inputs, /*is_last=*/false); }

void FailureExchange::withdraw(const Taint& loss) { send(std::vector(is_invalid_.size(), loss), /*is_last=*/true); }

void FailureExchange::send(std::span<const Taint> inputs, bool is_last) {
  peers::Words words;
  if (const auto first = std::ranges::find_if(inputs, [](const Taint& x) { return x != nullptr; });
      first != inputs.end()) {
    words.push_back(is_last);
    for (const Taint& input : inputs) words.push_back(input != nullptr);
    write_failure(words, *(*first)->front().failure, comm_->coordinator->rank());
  }
  exchange_ = comm_->coordinator->start_exchange(ids_, rounds_++, std::move(words));
  deadline_ = peers::Clock::now() + comm_->timeout.load();
}

FailureExchange::State FailureExchange::state() {
  if (!comm_->coordinator->wait(*exchange_, {})) {
    if (peers::Clock::now() < deadline_) return State::Open;
    give_up(c10::str("timeout: not all ranks ended it within ", comm_->timeout.load().count(), " ms"));
    return State::Over;
  }
  if (exchange_->lost) {
    give_up(c10::str("rank ", *exchange_->lost, " has died, or has left before its end"));
    return State::Over;
  }
  const std::span<const uint64_t> words = exchange_->words;
  if (words.empty()) return State::Over;
  bool has_news = false;
  for (size_t i = 0; i < is_invalid_.size(); ++i) {
    if (words[1 + i] && !is_invalid_[i]) is_invalid_[i] = has_news = true;
  }
  if (!failure_) failure_ = read_failure(words.last(kMessageWords));
  return has_news && !words[0] ? State::HasNews : State::Over;
}

void FailureExchange::give_up(const std::string& reason) {
  is_invalid_.assign(is_invalid_.size(), true);
  failure_ = std::make_shared<Failure>();
  failure_->kind = Failure::Kind::Distributed;
  failure_->message = "a program with collectives may have had invalid inputs on another rank: " + reason;
}

std::shared_ptr<Failure> FailureExchange::failure_for(size_t collective) const {
  return is_invalid_[collective] ? failure_ : nullptr;
}

std::function<void()> FailureExchange::waiter() const {
  return [coordinator = comm_->coordinator, exchange = exchange_] {
    if (!coordinator->wait(*exchange, peers::Clock::now() + kBetweenInterruptChecks)) check_interrupt.load()();
  };
}

}  // namespace torchtpu::engine
