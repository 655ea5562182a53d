#include "engine/schedule/loops.h"

#include <ranges>
#include <utility>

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

// What comes before and after a loop may take an eighth each.
size_t margin(size_t length) { return length / 8; }

// 0 unless the words between the margins repeat at least twice.
size_t period_of_middle(std::span<const uint64_t> words) {
  const std::span middle = words.subspan(margin(words.size()), words.size() - 2 * margin(words.size()));
  const size_t period = shortest_period(middle);
  return 2 * period > middle.size() ? 0 : period;
}

// Visits each read of an array that comes from outside the calls that `clear_notes` was given.
template <class Visit>
void for_each_input(std::span<const Call> calls, const Visit& visit) {
  for (const Call& call : calls) {
    for (const ArrayPtr& input : call.inputs) {
      if (!input->notes.needed) visit(*input);
    }
  }
}

void clear_notes(std::span<const Call> calls) {
  for (const Call& call : std::views::reverse(calls)) {
    for (const ArrayPtr& input : call.inputs) input->notes = {};
    for (const ArrayPtr& output : call.outputs) output->notes = {.needed = true};
  }
}

// Whether most of what a turn reads from outside is read by other turns too, as weights are and layers' weights are
// not.
bool turns_share_inputs(std::span<const Call> calls, const Loop& loop) {
  const auto turn_of = [&](size_t turn) { return calls.subspan(loop.start + turn * loop.period, loop.period); };
  clear_notes(calls);
  for (int32_t turn = 0; std::cmp_less(turn, loop.turns); ++turn) {
    for_each_input(turn_of(turn), [&](Array& x) { x.notes.mentions += std::exchange(x.notes.number, turn) != turn; });
  }
  int64_t shared_minus_own = 0;
  for_each_input(turn_of(loop.turns / 2), [&](const Array& x) { shared_minus_own += x.notes.mentions > 1 ? 1 : -1; });
  return shared_minus_own >= 0;
}

}  // namespace

std::optional<Loop> find_loop(std::span<const Call> calls) {
  std::vector<uint64_t> functions;
  functions.reserve(calls.size());
  for (const Call& call : calls) functions.push_back(call.function->hash().low);
  if (calls.empty() || !period_of_middle(functions)) return std::nullopt;

  // By their Functions alone, a turn through a stack of like layers looks like one turn for each layer. So each call's
  // word also names those of its inputs that are read more than once, which are the weights.
  clear_notes(calls);
  for_each_input(calls, [](Array& input) { ++input.notes.mentions; });
  std::vector<uint64_t> with_weights;
  for (const Call& call : calls) {
    ir::Hash word = call.function->hash();
    for_each_input({&call, 1}, [&](const Array& input) {
      if (input.notes.mentions > 1) word.add(reinterpret_cast<uintptr_t>(&input));
    });
    with_weights.push_back(word.low);
  }

  // If each turn reads its own batch twice, the batches pass for weights and no two turns have the same words. The
  // Functions alone then give the period.
  for (const std::vector<uint64_t>* words : {&with_weights, &functions}) {
    const size_t period = period_of_middle(*words);
    if (!period) continue;
    size_t first = margin(calls.size());
    size_t last = calls.size() - first;
    while (first > 0 && functions[first - 1] == functions[first - 1 + period]) --first;
    while (last < calls.size() && functions[last] == functions[last - period]) ++last;
    if (const Loop loop{first, period, (last - first) / period}; turns_share_inputs(calls, loop)) return loop;
  }
  return std::nullopt;
}

}  // namespace torchtpu::engine
