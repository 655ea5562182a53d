#include "engine/loops.h"

#include <algorithm>

namespace torchtpu::engine {
namespace {

// The shortest period of `words`, from the Knuth-Morris-Pratt border of the whole.
size_t shortest_period(std::span<const uint64_t> words) {
  std::vector<size_t> border(words.size());
  for (size_t i = 1, length = 0; i < words.size(); ++i) {
    while (length > 0 && words[i] != words[length]) length = border[length - 1];
    if (words[i] == words[length]) ++length;
    border[i] = length;
  }
  return words.size() - border.back();
}

size_t margin(size_t length) { return length / 8; }

// 0 unless the words between the margins repeat at least twice.
size_t period_of_middle(std::span<const uint64_t> words) {
  const std::span middle = words.subspan(margin(words.size()), words.size() - 2 * margin(words.size()));
  const size_t period = shortest_period(middle);
  return 2 * period > middle.size() ? 0 : period;
}

template <class Visit>
void for_each_buffer(std::span<const Call> run, const Visit& visit) {
  for (const Call& call : run) {
    for (const ValuePtr& input : call.inputs) {
      if (input->stage != Value::Stage::Pending) visit(*input);
    }
  }
}

// Notes in each buffer how many turns of `loop` read it.
void count_turns(std::span<const Call> run, const Loop& loop) {
  for_each_buffer(run, [](Value& buffer) { buffer.notes = {}; });
  for (size_t turn = 0; turn < loop.turns; ++turn) {
    for_each_buffer(run.subspan(loop.start + turn * loop.period, loop.period), [&](Value& buffer) {
      if (std::exchange(buffer.notes.number, static_cast<int32_t>(turn)) != static_cast<int32_t>(turn)) {
        ++buffer.notes.mentions;
      }
    });
  }
}

}  // namespace

std::optional<Loop> find_loop(std::span<const Call> run) {
  if (run.empty()) return std::nullopt;
  std::vector<uint64_t> functions;
  functions.reserve(run.size());
  for (const Call& call : run) functions.push_back(call.function->hash().low);
  if (!period_of_middle(functions)) return std::nullopt;

  // One word a call. Weights tell a turn from a layer, so a buffer that is read again and again counts by identity.
  for_each_buffer(run, [](Value& buffer) { buffer.notes = {}; });
  for_each_buffer(run, [](Value& buffer) { ++buffer.notes.mentions; });
  std::vector<uint64_t> words;
  for (const Call& call : run) {
    ir::Hash word = call.function->hash();
    for_each_buffer({&call, 1}, [&](const Value& buffer) {
      if (buffer.notes.mentions > 1) word.add(reinterpret_cast<uintptr_t>(&buffer));
    });
    words.push_back(word.low);
  }

  // A batch that each turn reads twice spoils the identities, and then the Functions alone must do.
  for (const std::vector<uint64_t>* sequence : {&words, &functions}) {
    const size_t period = period_of_middle(*sequence);
    if (!period) continue;
    size_t first = margin(run.size());
    size_t last = run.size() - first;
    while (first > 0 && functions[first - 1] == functions[first - 1 + period]) --first;
    while (last < run.size() && functions[last] == functions[last - period]) ++last;
    const Loop loop{first, period, (last - first) / period};

    count_turns(run, loop);
    int64_t shared_minus_own = 0;
    for_each_buffer(run.subspan(first + loop.turns / 2 * period, period),
                    [&](const Value& buffer) { shared_minus_own += buffer.notes.mentions > 1 ? 1 : -1; });
    if (shared_minus_own >= 0) return loop;
  }
  return std::nullopt;
}

std::vector<size_t> find_initializers(std::span<const Call> run) {
  constexpr size_t kFewestDraws = 8;  // A step may draw a few batches.
  constexpr int64_t kFewestBytes = 64 << 20;
  std::vector<size_t> places;
  int64_t bytes = 0;
  for (size_t i = 0; i < run.size() && run[i].phase == Phase::Other; ++i) {
    if (!run[i].inputs.empty() || std::ranges::none_of(run[i].function->slots(), &ir::Slot::is_random)) continue;
    places.push_back(i);
    for (const ValuePtr& output : run[i].outputs) bytes += output->type.bytes();
  }
  if (places.size() < kFewestDraws || bytes < kFewestBytes) places.clear();
  return places;
}

}  // namespace torchtpu::engine
