// The terms are two words for each input and each offset, and then one for each result.
#include "engine/terms.h"

#include <algorithm>

namespace torchtpu::engine {
namespace {

// A choice goes with its complement, so that it survives the maximum only if all have made it.
void propose(peers::Words& terms, std::optional<uint64_t> choice) {
  terms.insert(terms.end(), {choice ? *choice : ~uint64_t{0}, choice ? ~*choice : ~uint64_t{0}});
}

std::optional<uint64_t> next_choice(peers::Words::const_iterator& word) {
  const uint64_t choice = *word++;
  return choice == ~*word++ ? std::optional(choice) : std::nullopt;
}

}  // namespace

peers::Words terms_of(const Plan& plan, const std::vector<bool>& baked) {
  peers::Words terms;
  for (const int32_t output : plan.form.donations) {
    propose(terms, output < 0 ? std::nullopt : std::optional<uint64_t>(plan.form.outputs[output]));
  }
  for (size_t slot = 0; slot < plan.slots.size(); ++slot) {
    if (plan.slots[slot].is_offset) propose(terms, baked[slot] ? std::optional(plan.scalars[slot]) : std::nullopt);
  }
  const size_t first = terms.size();
  if (!plan.form.outputs.empty()) terms.resize(first + plan.form.outputs.back() + 1);
  for (const int32_t place : plan.form.outputs) terms[first + place] = 1;
  return terms;
}

std::vector<bool> accept_terms(Plan& plan, const peers::Words& terms) {
  auto word = terms.begin();
  std::vector<std::optional<uint64_t>> heirs(plan.inputs.size());
  for (auto& heir : heirs) heir = next_choice(word);
  std::vector<bool> baked;
  baked.reserve(plan.slots.size());
  for (const ir::Slot& slot : plan.slots) baked.push_back(slot.is_offset && next_choice(word));

  Form form;
  for (int32_t place = 0; word != terms.end(); ++place) {
    if (*word++) form.outputs.push_back(place);
  }
  for (const auto& heir : heirs) {
    const auto output =
        heir ? std::ranges::lower_bound(form.outputs, static_cast<int32_t>(*heir)) - form.outputs.begin() : -1;
    form.donations.push_back(static_cast<int32_t>(output));
  }
  plan.reform(std::move(form));
  return baked;
}

}  // namespace torchtpu::engine
