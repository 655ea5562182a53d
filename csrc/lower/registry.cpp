#include "lower/registry.h"

namespace torchtpu::lower {
namespace {

std::vector<void (*)()>& families() {
  static std::vector<void (*)()> all;
  return all;
}

std::deque<Rule>& table() {
  static auto& all = *new std::deque<Rule>;
  return all;
}

}  // namespace

Family::Family(void (*add_rules)()) noexcept { families().push_back(add_rules); }

Rule& detail::add(Rule rule) { return table().emplace_back(std::move(rule)); }

const std::deque<Rule>& rules() {
  static const std::deque<Rule>& complete = []() -> const std::deque<Rule>& {
    for (const auto add_rules : families()) add_rules();
    return table();
  }();
  return complete;
}

KernelBuilder& kernel_builder() {
  static auto& instance = *new KernelBuilder;
  return instance;
}

}  // namespace torchtpu::lower
