#include "engine/execute/borrowing.h"

#include <algorithm>
#include <ranges>

#include "engine/base/settings.h"

namespace torchtpu::engine {
namespace {

constexpr int64_t kUsesBeforeLending = 2;
// A borrowed program does a little more work than is needed. After this many steps a compile pays.
constexpr int64_t kMostBorrows = 1000;

// The copies take over the results that are `needed` and not `given`, and the segment gets new arrays in their place.
Calls split_off(Calls& segment, ska::flat_hash_set<const Array*> needed,
                const ska::flat_hash_set<const Array*>& given) {
  const auto is_missing = [&](const ArrayPtr& x) { return needed.count(x.get()) && !given.count(x.get()); };
  Calls rest;
  Replacements replacements;
  for (const Call& call : std::views::reverse(segment)) {
    if (std::ranges::none_of(call.outputs, is_missing)) continue;
    for (const ArrayPtr& input : call.inputs) needed.insert(input.get());
    Call& copy = rest.emplace_back(call);
    copy.checks = Call::Checks::Made;
    for (ArrayPtr& result : copy.outputs) {
      (given.count(result.get()) ? result : replacements[result.get()]) =
          c10::make_intrusive<Array>(result->type, result->device);
    }
  }
  std::ranges::reverse(rest);
  replace_arrays(segment, std::move(replacements));
  return rest;
}

}  // namespace

ProgramPtr find_lender(ProgramCache& programs, const Plan& plan, std::optional<HostRead> read) {
  ProgramPtr partial;
  for (ProgramPtr& sibling : programs.siblings_of(plan)) {
    if (sibling->uses < kUsesBeforeLending || sibling->borrows >= kMostBorrows || !sibling->suits(plan)) continue;
    const std::vector<int32_t>& given = sibling->interface.outputs;
    if (std::ranges::includes(given, plan.interface.outputs)) return sibling;
    if (!read || sibling->gave_too_little) continue;
    const auto wanted = static_cast<size_t>(std::ranges::find(plan.outputs, read->array) - plan.outputs.begin());
    if (wanted == plan.outputs.size() || std::ranges::binary_search(given, plan.interface.outputs[wanted])) {
      partial = std::move(sibling);
    }
  }
  return partial;
}

Calls borrow(const Program& lender, Calls& segment, Plan& plan) {
  const std::vector<Array*> needed = plan.outputs;
  plan.set_interface(lender.interface);
  Calls rest = split_off(segment, {needed.begin(), needed.end()}, {plan.outputs.begin(), plan.outputs.end()});
  for (int64_t i = 0; i < std::ssize(plan.inputs); ++i) {
    if (plan.interface.donations[i] >= 0 && is_held_outside(*plan.inputs[i])) plan.kept.push_back(i);
  }
  ++lender.borrows;
  ++counters.borrows;
  return rest;
}

}  // namespace torchtpu::engine
