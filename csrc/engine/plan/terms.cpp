// The terms are two words for each input and each offset, and then one for each result.
#include "engine/plan/terms.h"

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

peers::Words terms_of(const Plan& plan, const std::vector<bool>& specialized) {
  peers::Words terms;
  for (const int32_t output : plan.interface.donations) {
    propose(terms, output < 0 ? std::nullopt : std::optional<uint64_t>(plan.interface.outputs[output]));
  }
  for (size_t scalar_arg = 0; scalar_arg < plan.scalar_args.size(); ++scalar_arg) {
    if (plan.scalar_args[scalar_arg].is_offset)
      propose(terms, specialized[scalar_arg] ? std::optional(plan.scalars[scalar_arg]) : std::nullopt);
  }
  const size_t first = terms.size();
  if (!plan.interface.outputs.empty()) terms.resize(first + plan.interface.outputs.back() + 1);
  for (const int32_t place : plan.interface.outputs) terms[first + place] = 1;
  return terms;
}

std::vector<bool> accept_terms(Plan& plan, const peers::Words& terms) {
  auto word = terms.begin();
  std::vector<std::optional<uint64_t>> takers(plan.inputs.size());
  for (auto& taker : takers) taker = next_choice(word);
  std::vector<bool> specialized;
  specialized.reserve(plan.scalar_args.size());
  for (const ir::ScalarArg& scalar_arg : plan.scalar_args)
    specialized.push_back(scalar_arg.is_offset && next_choice(word));

  Interface interface;
  for (int32_t place = 0; word != terms.end(); ++place) {
    if (*word++) interface.outputs.push_back(place);
  }
  for (const auto& taker : takers) {
    const auto output =
        taker ? std::ranges::lower_bound(interface.outputs, static_cast<int32_t>(*taker)) - interface.outputs.begin()
              : -1;
    interface.donations.push_back(static_cast<int32_t>(output));
  }
  plan.set_interface(std::move(interface));
  return specialized;
}

}  // namespace torchtpu::engine
