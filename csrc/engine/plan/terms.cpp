// The terms are a choice for each input (the result that it is donated to) and for each offset (the value that it is
// specialized to), and then a word for each result, which is 1 if the rank holds it.
#include "engine/plan/terms.h"

#include <algorithm>

namespace torchtpu::engine {
namespace {

// A choice is a word and its complement. After the maximum the two are still complements only if all ranks have chosen
// the same. No choice is all ones twice, which overrides every other.
void append_choice(peers::Words& terms, std::optional<uint64_t> choice) {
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
    append_choice(terms, output < 0 ? std::nullopt : std::optional<uint64_t>(plan.interface.outputs[output]));
  }
  for (size_t i = 0; i < plan.scalar_args.size(); ++i) {
    if (plan.scalar_args[i].is_offset)
      append_choice(terms, specialized[i] ? std::optional(plan.scalars[i]) : std::nullopt);
  }
  const size_t first = terms.size();
  if (!plan.interface.outputs.empty()) terms.resize(first + plan.interface.outputs.back() + 1);
  for (const int32_t index : plan.interface.outputs) terms[first + index] = 1;
  return terms;
}

std::vector<bool> accept_terms(Plan& plan, const peers::Words& terms) {
  auto word = terms.begin();
  std::vector<std::optional<uint64_t>> takers(plan.inputs.size());
  for (auto& taker : takers) taker = next_choice(word);
  std::vector<bool> specialized;
  specialized.reserve(plan.scalar_args.size());
  for (const ir::ScalarArg& arg : plan.scalar_args) specialized.push_back(arg.is_offset && next_choice(word));

  Interface interface;
  for (int32_t index = 0; word != terms.end(); ++index) {
    if (*word++) interface.outputs.push_back(index);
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
