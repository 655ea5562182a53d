#include "engine/schedule/timed_work.h"

#include <algorithm>
#include <tuple>

#include "engine/plan/plan.h"
#include "engine/schedule/loops.h"
#include "ir/emit/flops.h"

namespace torchtpu::engine {
namespace {

// A loop of a model may well drop or repeat some of its work. It is a benchmark once it would time this many times too
// short, or, if it has fewer turns than that, as a single turn.
constexpr size_t kToleratedError = 4;
constexpr double kSlack = 1.0 / 16;  // The share of what comes before and after the loop.

constexpr size_t kCostsRemembered = 1 << 12;

struct Cost {
  double all = 0;
  double products = 0;
};

Cost cost_of(const ir::Function& function) {
  thread_local ska::flat_hash_map<uint64_t, Cost> known;
  if (known.size() == kCostsRemembered) known.clear();
  const auto [entry, is_new] = known.emplace(function.hash().low, Cost());
  if (!is_new) return entry->second;
  const int64_t flops = ir::flops_of(function);
  int64_t elements = 0;
  for (const ir::Type& input : function.inputs()) elements += input.numel();
  for (const ir::Id result : function.results()) elements += function.type(result).numel();
  return entry->second = {static_cast<double>(flops + elements), static_cast<double>(flops)};
}

ir::Hash place_of(const Call& call) {
  return ir::Hash(call.function->hash()).add(reinterpret_cast<uintptr_t>(call.site.source.line));
}

struct Facts {
  bool is_live = false;  // A check does not count: it needs little of its call.
  bool is_fill = false;  // It has no inputs, or is dead and reads only dead fills.
  uint64_t value = 0;    // Equal for calls that XLA would merge.
  uint64_t recipe = 0;   // Equal for those, and for calls that the same code makes from other data.
};

// Afterwards each result's scratch number is that of its call.
std::vector<Facts> survey(std::span<const Call> calls) {
  mark_results(calls);
  for (int32_t i = 0; const Call& call : calls) {
    for (const ArrayPtr& output : call.outputs) output->scratch = {.mentions = 1, .number = i};
    for (const ArrayPtr& input : call.inputs) ++input->scratch.mentions;
    ++i;
  }
  std::vector<Facts> facts(calls.size());
  for (size_t i = calls.size(); i-- > 0;) {
    const auto is_held = [](const ArrayPtr& output) { return is_held_outside(*output); };
    facts[i].is_live = facts[i].is_live || is_collective(calls[i]) || std::ranges::any_of(calls[i].outputs, is_held);
    for (const ArrayPtr& input : calls[i].inputs) {
      if (facts[i].is_live && input->scratch.number >= 0) facts[input->scratch.number].is_live = true;
    }
  }
  const auto is_dead_fill = [&](const ArrayPtr& x) {
    return x->scratch.number >= 0 && facts[x->scratch.number].is_fill && !facts[x->scratch.number].is_live;
  };
  for (size_t i = 0; i < calls.size(); ++i) facts[i].is_fill = std::ranges::all_of(calls[i].inputs, is_dead_fill);
  return facts;
}

// The lineages of what a call updates beside giving a new tensor, as a batch norm does its statistics. They differ at
// each turn of a loop, yet XLA merges the rest.
c10::SmallVector<uint64_t, 8> state_of(const Call& call) {
  c10::SmallVector<uint64_t, 8> written;
  c10::SmallVector<uint64_t, 8> state;
  if (call.outputs.size() < 2) return state;
  for (const ArrayPtr& output : call.outputs) written.push_back(output->lineage());
  std::ranges::sort(written);
  for (const ArrayPtr& input : call.inputs) {
    if (std::ranges::binary_search(written, input->lineage())) state.push_back(input->lineage());
  }
  if (state.size() >= written.size()) state.clear();
  std::ranges::sort(state);
  return state;
}

void name_calls(std::span<const Call> calls, std::vector<Facts>& facts) {
  ska::flat_hash_map<uint64_t, uint64_t> recipes;  // By value.
  recipes.reserve(calls.size());
  for (size_t i = 0; i < calls.size(); ++i) {
    const Call& call = calls[i];
    ir::Hash value = call.function->hash();
    ir::Hash recipe = place_of(call);
    for (const uint64_t scalar : call.scalars) value.add(scalar);
    if (is_collective(call) || call.phase == Phase::Recompute) value.add(i);  // Neither is ever merged.
    const c10::SmallVector<uint64_t, 8> state = state_of(call);
    for (const ArrayPtr& input : call.inputs) {
      const int32_t source = input->scratch.number;
      if (source < 0 || std::ranges::binary_search(state, input->lineage())) {
        value.add(state.empty() ? reinterpret_cast<uintptr_t>(input.get()) : input->lineage());
      } else {
        const ArrayList& siblings = calls[source].outputs;
        const auto index = static_cast<uint64_t>(std::ranges::find(siblings, input) - siblings.begin());
        value.add(facts[source].value + index);
        recipe.add(facts[source].recipe + index);
      }
    }
    facts[i].value = value.low;
    facts[i].recipe = recipes.emplace(value.low, recipe.low).first->second;
  }
}

// For each call, whether a program would skip it although it is one of several: it is dead, or equals a live one.
std::vector<bool> skipped_repeats(std::span<const Facts> facts) {
  ska::flat_hash_map<uint64_t, size_t> counts;
  if (!std::ranges::all_of(facts, &Facts::is_live)) {
    counts.reserve(facts.size());
    for (const Facts& call : facts) ++counts[call.recipe];
  }
  ska::flat_hash_set<uint64_t> computed;
  computed.reserve(facts.size());
  std::vector<bool> skipped;
  for (const Facts& call : facts) {
    skipped.push_back(call.is_live ? !computed.insert(call.value).second && !call.is_fill : counts[call.recipe] > 1);
  }
  return skipped;
}

// One call of each turn. A turn may use a recipe several times, as attention does its projection.
std::vector<size_t> one_of_each_turn(std::span<const Facts> facts, uint64_t recipe) {
  std::vector<size_t> uses;
  std::vector<uint64_t> gaps;
  for (size_t i = 0; i < facts.size(); ++i) {
    if (facts[i].recipe != recipe) continue;
    if (!uses.empty()) gaps.push_back(i - uses.back());
    uses.push_back(i);
  }
  const size_t in_a_turn = shortest_period(gaps);
  if (2 * in_a_turn > uses.size()) return uses;
  std::vector<size_t> firsts;
  for (size_t i = 0; i < uses.size(); i += in_a_turn) firsts.push_back(uses[i]);
  return firsts;
}

// A turn begins as far before its anchor as the first two turns agree.
std::vector<size_t> bounds_around(std::span<const Call> calls, std::span<const size_t> anchors, bool complete) {
  size_t most = anchors[0];
  for (size_t i = 1; i < anchors.size(); ++i) most = std::min(most, anchors[i] - anchors[i - 1] - 1);
  size_t lead = 0;
  while (lead < most && place_of(calls[anchors[0] - lead - 1]) == place_of(calls[anchors[1] - lead - 1])) ++lead;
  std::vector<size_t> bounds;
  for (const size_t anchor : anchors) bounds.push_back(anchor - lead);
  if (complete) bounds.push_back(std::min(calls.size(), 2 * bounds.back() - bounds[bounds.size() - 2]));
  return bounds;
}

}  // namespace

Work work_of(std::span<const Call> calls) {
  const std::vector<Facts> facts = survey(calls);
  Work work;
  double costliest = 0;
  bool needs_backward = false;
  for (size_t i = 0; i < calls.size(); ++i) {
    const double cost = cost_of(*calls[i].function).all;
    if (calls[i].phase == Phase::Backward) (facts[i].is_live ? needs_backward : work.drops_backward) = true;
    if (facts[i].is_fill) {
      if (!facts[i].is_live) work.dropped_fills += cost;
    } else if (facts[i].is_live) {
      work.computed += cost;
    } else {
      work.dropped += cost;
      if (cost > costliest) std::tie(costliest, work.dropped_at) = std::pair(cost, calls[i].site.source.line);
    }
  }
  work.drops_backward = work.drops_backward && !needs_backward;
  return work;
}

std::vector<size_t> find_turns(std::span<const Call> calls, bool complete, bool with_fills) {
  if (calls.size() < 2) return {};
  std::vector<Facts> facts = survey(calls);
  name_calls(calls, facts);
  const std::vector<bool> skipped = skipped_repeats(facts);
  if (std::ranges::count(skipped, true) == 0) return {};

  for (const bool counts_fills : {false, true}) {
    if (counts_fills && !with_fills) break;
    const auto cost = [&](size_t i) { return facts[i].is_fill && !counts_fills ? 0 : cost_of(*calls[i].function).all; };
    // The recipe that loses most marks the turns.
    ska::flat_hash_map<uint64_t, double> losses;
    std::pair<double, uint64_t> worst{};
    for (size_t i = 0; i < calls.size(); ++i) {
      if (!skipped[i]) continue;
      if (const double loss = losses[facts[i].recipe] += cost(i); loss > worst.first) worst = {loss, facts[i].recipe};
    }
    if (worst.first == 0) continue;
    std::vector<size_t> bounds = bounds_around(calls, one_of_each_turn(facts, worst.second), complete);
    const size_t turns = bounds.size() - 1;
    const auto is_mostly_skipped = [&](size_t first, size_t last, const auto& measure) {
      double all = 0;
      double kept = 0;
      for (size_t i = first; i < last; ++i) {
        const double amount = measure(i);
        all += amount;
        if (!skipped[i]) kept += amount;
      }
      return kept <= all * (1 / static_cast<double>(std::min(turns, kToleratedError)) + kSlack);
    };
    // A loop that keeps its products is a model's, however much it repeats to prepare their weights.
    const auto products = [&](size_t i) { return cost_of(*calls[i].function).products; };
    if (turns >= 2 && is_mostly_skipped(0, complete ? calls.size() : bounds.back(), cost) &&
        is_mostly_skipped(bounds.front(), bounds.back(), products)) {
      return bounds;
    }
  }
  return {};
}

bool ends_once(std::span<const Call> calls) {
  const ArrayList ends = loose_ends(calls);
  ska::flat_hash_set<uint64_t> places;
  int64_t firsts_minus_repeats = 0;
  const ArrayPtr* end = ends.begin();
  for (const Call& call : calls) {
    int64_t bytes = 0;
    for (; end != ends.end() && std::ranges::count(call.outputs, *end) > 0; ++end) bytes += (*end)->type.bytes();
    if (bytes > 0) firsts_minus_repeats += places.insert(place_of(call).low).second ? bytes : -bytes;
  }
  return firsts_minus_repeats >= 0;
}

// What a forward op gives beside a result that is read, such as a norm's mean, is a by-product. No gradient is one.
ArrayList loose_ends(std::span<const Call> calls) {
  mark_results(calls);
  for (const Call& call : calls) {
    for (const ArrayPtr& input : call.inputs) input->scratch.is_marked = false;
  }
  const auto is_unread = [](const ArrayPtr& output) { return output->scratch.is_marked; };
  ArrayList ends;
  for (const Call& call : calls) {
    if (call.phase == Phase::Backward || std::ranges::all_of(call.outputs, is_unread))
      std::ranges::copy_if(call.outputs, std::back_inserter(ends), is_unread);
  }
  return ends;
}

}  // namespace torchtpu::engine
