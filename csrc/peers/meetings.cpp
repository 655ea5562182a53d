#include "peers/meetings.h"

#include <algorithm>

namespace torchtpu::peers {
namespace {

// A message is a meeting's key, these two, and the sender's words.
constexpr size_t kRound = 3;
constexpr size_t kLost = 4;
constexpr size_t kHeader = 5;

}  // namespace

void Meetings::join(const Seat& seat, uint64_t topic, Words words, Done done) {
  const Key key{seat.group->id, seat.sequence, topic};
  Meeting& meeting = open_[key];
  meeting.group = seat.group;
  meeting.words = std::move(words);
  meeting.done = std::move(done);
  send(key, meeting);
  proceed(key);
}

void Meetings::send(const Key& key, const Meeting& meeting) {
  const Group& group = *meeting.group;
  const size_t distance = size_t{1} << meeting.round;
  if (distance >= group.ranks.size()) return;
  Words message{std::get<0>(key), std::get<1>(key), std::get<2>(key), meeting.round, meeting.lost};
  message.insert(message.end(), meeting.words.begin(), meeting.words.end());
  mailbox_.send(group.ranks[(group.position + distance) % group.ranks.size()], message);
}

void Meetings::receive(const Words& message) {
  if (message.size() < kHeader) return;
  const Key key{message[0], message[1], message[2]};
  Meeting& meeting = open_[key];
  meeting.inbox[message[kRound]] = message;
  meeting.lost = std::max(meeting.lost, message[kLost]);
  proceed(key);
}

// Once a loss is known, it is passed on without waiting for anyone.
void Meetings::proceed(const Key& key) {
  const auto found = open_.find(key);
  if (found == open_.end() || !found->second.group) return;
  Meeting& meeting = found->second;
  const size_t count = meeting.group->ranks.size();
  while (size_t{1} << meeting.round < count) {
    if (const auto message = meeting.inbox.extract(meeting.round)) {
      const Words& theirs = message.mapped();
      meeting.words.resize(std::max(meeting.words.size(), theirs.size() - kHeader));
      for (size_t i = kHeader; i < theirs.size(); ++i) {
        meeting.words[i - kHeader] = std::max(meeting.words[i - kHeader], theirs[i]);
      }
    } else if (!meeting.lost) {
      const int sender = meeting.group->ranks[(meeting.group->position + count - (size_t{1} << meeting.round)) % count];
      if (!mailbox_.has_lost(sender)) return;
      meeting.lost = sender + 1;
    }
    ++meeting.round;
    send(key, meeting);
  }
  const Meeting ended = std::move(meeting);
  open_.erase(found);
  if (ended.done) ended.done(ended.words, ended.lost ? std::optional<int>(ended.lost - 1) : std::nullopt);
}

void Meetings::notice_losses() {
  std::vector<Key> keys;
  keys.reserve(open_.size());
  for (const auto& [key, meeting] : open_) keys.push_back(key);
  for (const Key& key : keys) proceed(key);
}

std::optional<Clock::time_point> Meetings::awaited_since(const Seat& seat, uint64_t topic) const {
  const auto found = open_.find({seat.group->id, seat.sequence, topic});
  return found == open_.end() || found->second.group ? std::nullopt : std::optional(found->second.opened);
}

}  // namespace torchtpu::peers
