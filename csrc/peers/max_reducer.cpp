#include "peers/max_reducer.h"

#include <algorithm>

namespace torchtpu::peers {
namespace {

// A message is a reduction's key, these two, and the sender's words.
constexpr size_t kRound = 3;
constexpr size_t kLost = 4;
constexpr size_t kHeader = 5;

}  // namespace

void MaxReducer::join(const CollectiveId& id, uint64_t topic, Words words, Done done) {
  const Key key{id.group->id, id.sequence, topic};
  Reduction& reduction = open_[key];
  reduction.group = id.group;
  reduction.words = std::move(words);
  reduction.done = std::move(done);
  send(key, reduction);
  proceed(key);
}

void MaxReducer::send(const Key& key, const Reduction& reduction) {
  const Group& group = *reduction.group;
  const size_t distance = size_t{1} << reduction.round;
  if (distance >= group.ranks.size()) return;
  Words message{std::get<0>(key), std::get<1>(key), std::get<2>(key), reduction.round, reduction.lost};
  message.insert(message.end(), reduction.words.begin(), reduction.words.end());
  mailbox_.send(group.ranks[(group.position + distance) % group.ranks.size()], message);
}

void MaxReducer::receive(const Words& message) {
  if (message.size() < kHeader) return;
  const Key key{message[0], message[1], message[2]};
  Reduction& reduction = open_[key];
  reduction.inbox[message[kRound]] = message;
  reduction.lost = std::max(reduction.lost, message[kLost]);
  proceed(key);
}

// Goes through all the rounds whose messages have arrived. Once a rank is known to be lost, it sends that news in each
// remaining round and waits for nobody.
void MaxReducer::proceed(const Key& key) {
  const auto found = open_.find(key);
  if (found == open_.end() || !found->second.group) return;
  Reduction& reduction = found->second;
  const size_t count = reduction.group->ranks.size();
  while (size_t{1} << reduction.round < count) {
    if (const auto message = reduction.inbox.extract(reduction.round)) {
      const Words& theirs = message.mapped();
      reduction.words.resize(std::max(reduction.words.size(), theirs.size() - kHeader));
      for (size_t i = kHeader; i < theirs.size(); ++i) {
        reduction.words[i - kHeader] = std::max(reduction.words[i - kHeader], theirs[i]);
      }
    } else if (!reduction.lost) {
      const int sender =
          reduction.group->ranks[(reduction.group->position + count - (size_t{1} << reduction.round)) % count];
      if (!mailbox_.has_lost(sender)) return;
      reduction.lost = sender + 1;
    }
    ++reduction.round;
    send(key, reduction);
  }
  const Reduction ended = std::move(reduction);
  open_.erase(found);
  if (ended.done) ended.done(ended.words, ended.lost ? std::optional<int>(ended.lost - 1) : std::nullopt);
}

void MaxReducer::check_for_lost_ranks() {
  std::vector<Key> keys;
  keys.reserve(open_.size());
  for (const auto& [key, reduction] : open_) keys.push_back(key);
  for (const Key& key : keys) proceed(key);
}

std::optional<Clock::time_point> MaxReducer::awaited_since(const CollectiveId& id, uint64_t topic) const {
  const auto found = open_.find({id.group->id, id.sequence, topic});
  return found == open_.end() || found->second.group ? std::nullopt : std::optional(found->second.opened);
}

}  // namespace torchtpu::peers
