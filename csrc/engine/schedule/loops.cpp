#include "engine/schedule/loops.h"

#include <algorithm>
#include <utility>

namespace torchtpu::engine {
namespace {

// What comes before and after a loop may take an eighth each.
size_t margin(size_t length) { return length / 8; }

// 0 unless the words between the margins repeat at least twice.
size_t period_of_middle(std::span<const uint64_t> words) {
  const std::span middle = words.subspan(margin(words.size()), words.size() - 2 * margin(words.size()));
  const size_t period = shortest_period(middle);
  return 2 * period > middle.size() ? 0 : period;
}

// Visits each read of an array that comes from outside the calls that `mark_results` was given.
template <class Visit>
void for_each_input(std::span<const Call> calls, const Visit& visit) {
  for (const Call& call : calls) {
    for (const ArrayPtr& input : call.inputs) {
      if (!input->scratch.is_marked) visit(*input);
    }
  }
}

// Whether most of what an iteration reads from outside is read by other iterations too, as weights are and layers'
// weights are not. What is uploaded while the loop runs is a batch, and counts for neither.
bool iterations_share_inputs(std::span<const Call> calls, const Loop& loop) {
  const auto calls_of = [&](size_t iteration) {
    return calls.subspan(loop.start + iteration * loop.period, loop.period);
  };
  mark_results(calls);
  for (int32_t iteration = 0; std::cmp_less(iteration, loop.iterations); ++iteration) {
    for_each_input(calls_of(iteration),
                   [&](Array& x) { x.scratch.mentions += std::exchange(x.scratch.number, iteration) != iteration; });
  }
  uint64_t began = 0;  // Later arrays have higher lineages.
  for (const Call& call : calls.first(loop.start + loop.period)) {
    for (const ArrayPtr& output : call.outputs) began = std::max(began, output->lineage());
  }
  int64_t shared_minus_own = 0;
  for_each_input(calls_of(loop.iterations / 2), [&](const Array& x) {
    if (x.scratch.mentions > 1) {
      ++shared_minus_own;
    } else if (began == 0 || x.lineage() < began) {
      --shared_minus_own;
    }
  });
  return shared_minus_own >= (loop.sizes_vary ? 1 : 0);  // Unlike tensors that are filled alike are no loop.
}

}  // namespace

// From the Knuth-Morris-Pratt border of the whole.
size_t shortest_period(std::span<const uint64_t> words) {
  std::vector<size_t> border(words.size());
  for (size_t i = 1, length = 0; i < words.size(); ++i) {
    while (length > 0 && words[i] != words[length]) length = border[length - 1];
    if (words[i] == words[length]) ++length;
    border[i] = length;
  }
  return words.size() - border.back();
}

std::optional<Loop> find_loop(std::span<const Call> calls) {
  std::vector<uint64_t> functions;
  functions.reserve(calls.size());
  for (const Call& call : calls) functions.push_back(call.function->hash().low);
  if (calls.empty()) return std::nullopt;
  const bool sizes_vary = !period_of_middle(functions);
  if (sizes_vary) {
    if (std::ranges::count(calls, Phase::Backward, &Call::phase) > 0) return std::nullopt;  // A step stays whole.
    for (size_t i = 0; i < calls.size(); ++i) functions[i] = calls[i].function->structure().low;
    if (!period_of_middle(functions)) return std::nullopt;
  }

  // By their Functions alone, an iteration through a stack of like layers looks like one iteration for each layer. So
  // each call's word also names those of its inputs that are read more than once, which are the weights.
  mark_results(calls);
  for_each_input(calls, [](Array& input) { ++input.scratch.mentions; });
  std::vector<uint64_t> with_weights;
  for (const Call& call : calls) {
    ir::Hash word = sizes_vary ? call.function->structure() : call.function->hash();
    for_each_input({&call, 1}, [&](const Array& input) {
      if (input.scratch.mentions > 1) word.add(reinterpret_cast<uintptr_t>(&input));
    });
    with_weights.push_back(word.low);
  }

  // If each iteration reads its own batch twice, the batches pass for weights and no two iterations have the same
  // words. The Functions alone then give the period.
  for (const std::vector<uint64_t>* words : {&with_weights, &functions}) {
    const size_t period = period_of_middle(*words);
    if (!period) continue;
    size_t first = margin(calls.size());
    size_t last = calls.size() - first;
    while (first > 0 && functions[first - 1] == functions[first - 1 + period]) --first;
    while (last < calls.size() && functions[last] == functions[last - period]) ++last;
    const Loop loop{first, period, (last - first) / period, sizes_vary};
    if (iterations_share_inputs(calls, loop)) return loop;
  }
  return std::nullopt;
}

}  // namespace torchtpu::engine
