#include "device/formula.h"

#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <cctype>

namespace torchtpu::device {

// The formula's node is called "MaxPool2DWithIndicesBackward0". That of a user's Function has no digit at its end.
bool is_in_formula_of(std::string_view op) {
  if (replays_formulas) return true;
  const auto node = torch::autograd::get_current_node();
  if (!node) return false;
  std::string wanted(op);
  std::erase(wanted, '_');
  return std::ranges::equal(node->name(), wanted + '0', {}, [](unsigned char letter) { return std::tolower(letter); });
}

}  // namespace torchtpu::device
